"""The time from spec text to generated source, by statement count: `python -m benchmarks.lowering`."""

import argparse
import itertools
import time

from kernelpost_compiler import frontend
from kernelpost_compiler.options import Options
from kernelpost_compiler.pipeline import lower_program
from kernelpost_compiler.target import Target
from kernelpost_testing.targets import CPU, GPU

_RUN_COUNTER = itertools.count()
_STATEMENT_FORMS = {"`exp(Y) + 1`": "exp({0}) + 1", "`Y * Y + 1`": "{0} * {0} + 1", "`softmax(Y)`": "softmax({0})"}


def make_chain_spec(step: str, length: int) -> str:
    statements = (f"Y{k + 1} = {step.format(f'Y{k}')}" for k in range(length))
    return "\n".join(["Y0: float16[r, c]", *statements])


def measure_lowering_ms(spec: str, target: Target) -> float:
    uncached_spec = f"{spec}\n# {next(_RUN_COUNTER)}"
    start = time.perf_counter()
    lower_program(frontend.check(uncached_spec, shapes={"Y0": (4096, 1024)}), target, Options())
    return (time.perf_counter() - start) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--statements", type=int, nargs="+", default=[1, 100, 1000])
    lengths = parser.parse_args().statements
    print("| Statement | Templates |", " | ".join(f"{length:,}" for length in lengths), "|")
    print("|---" * (len(lengths) + 2) + "|")
    for (name, step), target in itertools.product(_STATEMENT_FORMS.items(), (CPU, GPU)):
        best = [
            min(measure_lowering_ms(make_chain_spec(step, n), target) for _ in range(9 if n < 10 else 2))
            for n in lengths
        ]
        print(f"| {name} | {target.kind.upper()} |", " | ".join(f"{ms:,.1f} ms" for ms in best), "|")


if __name__ == "__main__":
    main()
