"""The unit that a template receives, and the unit that it produces."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernelpost_compiler.ir.kernel import Kernel
from kernelpost_compiler.ir.tensor import Stage, Tensor
from kernelpost_compiler.plan import BoxLayout


@dataclass(frozen=True, slots=True)
class Group:
    """Stages that are computed by one kernel, in program order."""

    stages: tuple[Stage, ...]
    stored: frozenset[str]
    """The names of the stages that are outputs or that another kernel reads."""
    producers: tuple[Stage, ...] = ()
    """The stages of a multi-stage pattern that precede `stages[0]`. They are never stored."""

    @staticmethod
    def of(stage: Stage) -> Group:
        """Return a group that computes and stores `stage` alone."""
        return Group((stage,), frozenset({stage.name}))


class Dispatch(NamedTuple):
    """A kernel and how to launch it."""

    kernel: Kernel
    grid: tuple[int, int, int]
    tensors: tuple[Tensor, ...]
    """One for each of the kernel's buffers."""
    scalars: tuple[np.generic, ...]
    shared_bytes: int
    is_launch_bound: bool
    """Whether its single-core run time is comparable to the wake-up latency of a second CPU thread."""
    tensor_maps: tuple[tuple[Tensor, BoxLayout], ...] = ()
    """One for each of the kernel's tensor maps. Their tensors are among `tensors` too."""
