"""Defines a case, which is a workload at one dtype and size class, and selects cases from command-line options."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks.kernels.workloads import WORKLOADS
from benchmarks.kernels.workloads.definition import SIZE_CLASSES, Family, Workload


@dataclass(frozen=True)
class Case:
    name: str
    dtype: str
    size_class: str
    on_gpu: bool
    size_overrides: dict[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} {self.size_class}"

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.name]

    @property
    def family(self) -> Family:
        family = self.workload.family
        is_float32_matmul = self.dtype == "float32" and family in (Family.MATMUL, Family.MATMUL_FUSED)
        return Family.MATMUL_FLOAT32 if is_float32_matmul else family

    @property
    def sizes(self) -> dict[str, int]:
        size_class = "large_on_gpu" if self.on_gpu and self.size_class == "large" else self.size_class
        extents = zip(self.workload.dims.split(), getattr(self.workload, size_class), strict=True)
        return {name: self.size_overrides.get(name, extent) for name, extent in extents}


def add_selection_arguments(parser: argparse.ArgumentParser) -> None:
    dtypes = dict.fromkeys(dtype for workload in WORKLOADS.values() for dtype in workload.dtypes)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, metavar="WORKLOAD", help="any of %(choices)s")
    parser.add_argument("--family", nargs="+", action="extend", choices=[family.value for family in Family])
    parser.add_argument("--dtypes", nargs="+", choices=dtypes)
    parser.add_argument("--sizes", nargs="+", choices=SIZE_CLASSES)
    parser.add_argument("--every", action="store_true", help="run every size class in every dtype")
    parser.add_argument("--target", choices=("auto", "cuda", "opencl"), default="auto")


def select_cases(options: argparse.Namespace, on_gpu: bool) -> list[Case]:
    """Return the cases that `options` selects.

    On a GPU, every workload's first case precedes any workload's second, so that a truncated run covers all families.
    """
    ranked_cases = [
        (rank, case)
        for workload_index, workload in enumerate(WORKLOADS.values())
        if not options.workloads or workload.name in options.workloads
        for rank, case in enumerate(_iterate_cases(workload, workload_index, options, on_gpu))
        if not options.family or case.family in options.family
    ]
    if not ranked_cases:
        raise SystemExit("No case matches the given workloads, --family and --dtypes.")
    if on_gpu:
        families = list(Family)
        ranked_cases.sort(key=lambda entry: (entry[0], families.index(entry[1].family)))
    return [case for _, case in ranked_cases]


def _iterate_cases(
    workload: Workload, workload_index: int, options: argparse.Namespace, on_gpu: bool
) -> Iterator[Case]:
    """Yield the workload's cases. Where only some dtypes run by default, they rotate with `workload_index`."""
    for size_class in options.sizes or (("large", "awkward") if on_gpu and not options.every else SIZE_CLASSES):
        dtypes = list(workload.dtypes)
        if options.dtypes:
            dtypes = [dtype for dtype in dtypes if dtype in options.dtypes]
        elif not options.every and size_class != "large":
            dtypes = [dtypes[(workload_index + SIZE_CLASSES.index(size_class)) % len(dtypes)]]
        elif not options.every and on_gpu and {"float16", "bfloat16", "float32"} <= set(dtypes):
            dtypes.remove("float16" if workload_index % 2 else "bfloat16")
        for dtype in dtypes:
            yield Case(workload.name, dtype, size_class, on_gpu)
