"""Random padded stencils and conditions on positions, in rows long enough for a CPU to treat vectors differently."""

from random import Random

import pytest

from tests.compiler.programs import Case


def make_padded_stencil(seed):
    random = Random(seed)
    pick, number = random.choice, random.randint
    row, column = f"i + u - {number(0, 2)}", f"{pick(['j', '2 * j', 'c - j'])} {pick('+-')} v - {number(-3, 40)}"
    tests = [f"0 <= {row} < r", f"0 <= {column} < c"]
    tests += [f"j + v {pick(['<', '<=', '>', '>=', '!=', '=='])} {pick(['i', '32', '9 * i + 1', 'c // 2'])}"] * number(
        0, 1
    )
    inside, term = " and ".join(random.sample(tests, len(tests))), f"X[{row}, {column}]"
    loops = f"for u in range({number(1, 3)}) for v in range({pick([1, 2, 7, 20])})"
    body = pick(
        [
            f"sum({term} {loops} if {inside})",
            f"sum(({term} if {inside} else 1) {loops})",
            f"max(({term} {loops} if {inside}), default=-9)",
        ]
    )
    spec = f"X: T[r, c]; Y: auto[r, w]; Y[i, j] = {body}"
    width = pick([7, 28, 64, 150, 512, 700])
    return Case(spec, {"r": pick([2, 40]), "c": width + number(0, 9), "w": width}, pick(["float16", "int32"]))


@pytest.mark.parametrize("seed", range(12))
def test_padded_stencils(cpu, seed):
    make_padded_stencil(seed).assert_correct(cpu)
