"""Run the benchmarks and print a Markdown table: `python tools/bench [NAME ...]`.

Each runs in a process of its own, so that no peer's threads or heap disturb the next. A run of
them all also draws docs/speed.svg.
"""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

import chart
from harness import ROOT, Benchmark, NotRun, save_figures


def _load(attribute: str) -> dict[str, Benchmark]:
    """What the modules here list under `attribute`. They import their peers only when run."""
    modules = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py"))
    return {
        benchmark.__name__: benchmark
        for module in modules
        for benchmark in getattr(importlib.import_module(module), attribute, ())
    }


def _run(benchmark: Benchmark) -> int:
    try:
        figures = list(benchmark())
    except NotRun as reason:
        print(f"| {benchmark.__name__} | {reason} | | | NOT RUN |", flush=True)
        return 0
    print(*figures, sep="\n", flush=True)
    save_figures(benchmark.__name__, figures)
    return 0 if all(figure.met for figure in figures) else 1


def main() -> int:
    on_cpu, on_gpu = _load("BENCHMARKS"), _load("GPU_BENCHMARKS")
    benchmarks = on_cpu | on_gpu
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(benchmarks))
    parser.add_argument("--here", action="store_true", help="run in this process, with no header")
    parser.add_argument("--gpu", action="store_true", help="run those that need a GPU")
    parser.add_argument("--chart", action="store_true", help="draw it after some benchmarks too")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(benchmarks):
        parser.error(f"no benchmark {', '.join(unknown)}; choose from {', '.join(benchmarks)}")
    names = arguments.names or list(on_gpu if arguments.gpu else on_cpu)
    if arguments.here:
        return max(_run(benchmarks[name]) for name in names)
    print("| work | medians | result | target | |\n|---|---|---|---|---|", flush=True)
    folder = Path(__file__).parent
    statuses = [subprocess.call([sys.executable, folder, "--here", name]) for name in names]
    if arguments.chart or not (arguments.names or arguments.gpu):
        try:
            chart.draw(ROOT / "docs" / "speed.svg")
        except FileNotFoundError as missing:
            sys.exit(f"no chart: the benchmark {Path(missing.filename).stem} has yet to run")
    return max(map(abs, statuses))


if __name__ == "__main__":
    sys.exit(main())
