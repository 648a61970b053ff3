"""The reference evaluator: a program's meaning in vectorized NumPy, sharing no lowering with the kernels.

`verification` is the entry point. `stages` and `evaluator` walk the program one block at a time. Each value carries
an interval of permitted results (`value`, `intervals`, `sums`), which sampled rounding errors (`sampling`) keep
narrow however deep the program is.
"""

from kernelpost_compiler.reference.faults import locate_fault
from kernelpost_compiler.reference.verification import evaluate, verify

__all__ = ["evaluate", "locate_fault", "verify"]
