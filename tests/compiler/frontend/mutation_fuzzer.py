"""Mutates valid specs at random. Run it with `python -m tests.compiler.frontend.mutation_fuzzer 20000`.

Invariant under test: every mutated spec gives either a valid program or diagnostics, never another exception.
"""

import random
import re
import sys
import time
from collections import Counter

from kernelpost_compiler import frontend
from kernelpost_compiler.ir.tensor_text import format_program
from kernelpost_compiler.ir.tensor_verify import verify_program
from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_schemas.dtypes import DType
from tests.support.specs import EXAMPLES, MANUAL_SPECS

SPECS = [re.sub(r" *#.*", "", spec) for spec in (*MANUAL_SPECS, *(case["spec"] for case in EXAMPLES.values()))]
TOKEN = re.compile(r"\s+|\w+(?:\.\d+)?|\*\*|//|[<>=!]=|.")
NAMES = [*frontend.FUNCTION_NAMES, *frontend.DIRECTIVES, *frontend.CONSTANTS, *DType, "T", "auto", "range", "np", "é"]
ATOMS = [
    "0",
    "1",
    "-1",
    "2",
    "0.5",
    "1e999",
    "2**63",
    "9**9**9",
    "0x" + "f" * 300,
    "None",
    "True",
    "...",
    "()",
    "'s'",
    "1j",
]
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "@", "&", "<<", "<", "==", " and ", " or ", " in ", ",", "=", ":"]
INVALID_TOKENS = [
    *'()[]{}.;\\"#*~\n\t\r\0\f\ud800\u2019\u00a0\ufeff',
    " if ",
    " for ",
    "lambda:",
    "return ",
    "await ",
    ":=",
    "*",
]
WRAPPERS = [
    *["{f}({x})", "{f}({x}, {y})", "{f}({x}, {y}, {z})", "{f}({x}, axis={y})", "{f}([{x}, {y}])", "{x}.{f}({y})"],
    *["{x}[{y}]", "{x}[{y}:{z}]", "{x}[::{y}]", "{x}[{y}, None, {z}]", "{x}.T", "(-{x})", "(not {x})", "({x} {o} {y})"],
    *["({x} if {y} else {z})", "{f}({x} for q in range({y}))", "{f}(({x} for q in range({y}, {z}) if q), default={y})"],
]


def make_mutated_spec(rng):
    """Return a spec from the manual or the examples with one to three token-level mutations."""
    tokens = TOKEN.findall(rng.choice(SPECS))
    identifiers = [token for token in tokens if token[0].isalnum()]

    def choose_operand():
        return rng.choice(rng.choice([identifiers, identifiers, ATOMS]))

    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        token_index = rng.choice([index for index, token in enumerate(tokens) if not token.isspace()])
        token, mutation_draw = tokens[token_index], rng.random()
        if mutation_draw < 0.1:
            tokens[token_index] = rng.choice(
                [" ", token * 2, token * 300, rng.choice(INVALID_TOKENS), token + rng.choice(INVALID_TOKENS)]
            )
        elif mutation_draw < 0.15:
            lines = "".join(tokens).splitlines(keepends=True)
            lines[rng.randrange(len(lines))] = rng.choice([*lines, *rng.choice(SPECS).splitlines(keepends=True)])
            tokens = TOKEN.findall("".join(lines))
        elif token in NAMES:
            tokens[token_index] = rng.choice(NAMES)
        elif token in OPERATORS[:-3]:
            tokens[token_index] = rng.choice(OPERATORS)
        elif token[0].isalnum() and mutation_draw < 0.45:
            tokens[token_index] = choose_operand()
        elif token[0].isalnum():
            parts = {"f": rng.choice(NAMES), "o": rng.choice(OPERATORS), "y": choose_operand(), "z": choose_operand()}
            tokens[token_index] = rng.choice(WRAPPERS).format(x=token, **parts)
        else:
            tokens[token_index] = token + rng.choice([" ", f"{rng.choice(OPERATORS)}{choose_operand()}"])
    return "".join(tokens)


def check_mutated_spec(seed):
    """Check the mutated spec for `seed`, and return its first error code or `valid`. Other exceptions propagate."""
    rng = random.Random(seed)
    spec, dtype = make_mutated_spec(rng), rng.choice(list(DType))
    try:
        inputs = frontend.get_declared_inputs(spec, dtype)
        default_extent = rng.choice([0, 1, 2, 4, 4])
        shapes = {tensor.name: tuple(dim.constant or default_extent for dim in tensor.shape) for tensor in inputs}
        program = frontend.check(spec, dtype=dtype, shapes=rng.choice([shapes, {}]))
    except DiagnosedError as failure:
        lines = re.split(r"\r\n|\r|\n", spec)
        for diagnostic in failure.diagnostics:
            diagnostic.model_dump_json()
            assert diagnostic.code == "limit-exceeded" or 1 <= diagnostic.column <= len(lines[diagnostic.line - 1]) + 1
        return failure.diagnostics[0].code
    verify_program(program)
    format_program(program)
    return "valid"


def main(seed_count):
    """Check `seed_count` specs, print the outcomes, and return whether any crashed."""
    outcomes, max_duration_s = Counter(), 0
    for seed in range(seed_count):
        start = time.process_time()
        try:
            outcomes[check_mutated_spec(seed)] += 1
        except Exception as exception:
            outcomes["CRASH"] += 1
            print(f"seed {seed}: {exception!r:.300}")
        max_duration_s = max(max_duration_s, time.process_time() - start)
    print(dict(outcomes.most_common()), f"slowest: {max_duration_s * 1000:.0f} ms")
    return outcomes["CRASH"] > 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
