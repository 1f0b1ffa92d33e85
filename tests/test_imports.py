"""No module needs itself, and importing the package loads no more than it must."""

import graphlib

import grimp

from tests.support import run_python


def test_no_import_cycle_even_inside_a_function():
    graph = grimp.build_graph(
        "aioflow", "aioflow_cli", exclude_type_checking_imports=True, cache_dir=None
    )
    # Only type checkers make this one, but mypyc needs it under a condition of its own.
    graph.remove_import(importer="aioflow.tensor.core.tensor", imported="aioflow.tensor.methods")
    imports = {each: graph.find_modules_directly_imported_by(each) for each in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 300


def test_numpy_and_each_capability_load_on_first_use():
    result = run_python(
        """
        def loaded():
            names = "numpy aioflow.tensor aioflow.graphs aioflow.serving aioflow.dist ml_dtypes"
            print(*[each for each in names.split() if each in sys.modules], sep=",")

        loaded()
        af.ones(2) + 1
        loaded()
        from aioflow import graph
        loaded()
        from aioflow import *
        assert {"graph", "ones", "data"} <= {*dir(af)} & {*globals()}
        """
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [
        "",
        "numpy,aioflow.tensor",
        "numpy,aioflow.tensor,aioflow.graphs",
    ]


def test_threads_may_race_to_the_first_use():
    result = run_python(
        """
        from concurrent.futures import ThreadPoolExecutor

        names = "ones data Stream graph linalg batched save dist".split()
        start = threading.Barrier(len(names))
        with ThreadPoolExecutor(len(names)) as pool:
            list(pool.map(lambda name: (start.wait(), getattr(af, name)), names))
        print((af.ones(2) + 1).tolist())
        """
    )
    assert (result.stdout, result.stderr) == ("[2.0, 2.0]\n", "")
