"""Which reads of a function serve only to update what they read."""

import pytest

from aioflow._platform.bytecode import reads_of

ONLY_UPDATED = [
    "s.n += 1",
    "s.n += work(x) if x else 2",
    "s.n = s.n + 1",
    "s.n = (1 + s.n) % len(x)",
    "s.n = max(s.n, x.size)",
    "s.n = not s.n",
    "s.a.n += 1",
    "work().n += 1",
    "s['n'] += 1",
    "s['n'] = s['n'] + 1",
    "s['n'] = s.get('n', 0) + 1",
    "s[n] += 1",
    "s[n] = s.get(n, 0) + 1",
    "global g; g += work(x)",
    "global g; g = g + 1",
]
USED = [
    "n = s.n",
    "x.n = s.n",
    "s.n += 1; return x / s.n",
    "if s.n: s.n = False",
    "s.n = work(x, s.n)",
    "s.n = work(s.n, len(x))",
    "s.n = work(s.n, x.max)",
    "s.n += work(s.n)",
    "x = s.n = s.n + 1",
    "s.n = x = s.n + 1",
    "s.n = (x := s.n) + 1",
    "s.n, x = s.n + 1, x * s.n",
    "x[s.n] += 1",
    "s['m'] = s['n']",
    "x = s.get('n', 0) + 1; s['n'] = x",
    "s[x] = s[n]",
    "global g; s.g = g",
]


@pytest.mark.parametrize("line", ONLY_UPDATED + USED)
def test_a_read_is_an_update_only_if_nothing_else_gets_the_value(line):
    scope = {}
    exec(f"def f(s, x, n):\n {line}", scope)
    paths = reads_of(scope["f"].__code__).paths
    reads = [x for x in paths if x.variable == "g" or (x.steps and x.steps[-1][1] == "n")]
    assert reads and all(each.updated for each in reads) == (line in ONLY_UPDATED)
