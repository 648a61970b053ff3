"""Tensor IR: a program is a list of named stages, each an expression of its indices.

Nodes compare by identity and may be shared, so a walk memoizes. No operation has operands of mixed
types: every conversion is a `Cast`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.schedule import Directive
from kernelpost_schemas.diagnostics import Diagnostic, Span
from kernelpost_schemas.dtypes import DType

type ReduceKind = Literal[
    "sum", "prod", "max", "min", "any", "all", "argmax", "argmin", "softmax_statistics", "moments"
]

STATISTICS_PARTS: Mapping[ReduceKind, tuple[str, ...]] = {
    "softmax_statistics": ("maximum", "exponentials"),
    "moments": ("sum", "centre", "deviations", "squares"),
}
"""The results of the float reductions that have several. Only lowering creates these.

`exponentials` sums `exp(term - maximum)`. `deviations` sums `term - centre`, and `squares` its square, where `centre`
is a value near the mean, or NaN if a term is not finite.
"""


@dataclass(frozen=True, slots=True, eq=False)
class Expr:
    dtype: DType
    span: Span | None = field(default=None, kw_only=True)


@dataclass(frozen=True, slots=True, eq=False)
class Const(Expr):
    value: bool | int | float
    """The unrounded value. The precision option decides what a float is rounded to."""
    from_sizes: bool = False
    """A float like `rsqrt(d)`. It becomes a kernel argument, so that a new size needs no new kernel."""


@dataclass(frozen=True, slots=True, eq=False)
class Index(Expr):
    """An int64 computed from index variables and sizes. It divides only what is not negative, or sizes alone."""

    poly: Poly


@dataclass(frozen=True, slots=True, eq=False)
class Read(Expr):
    tensor: str
    indices: tuple[Expr, ...]
    """Of any integer types."""
    wraps: tuple[bool, ...]
    """For each index, whether a negative one counts from the end."""


@dataclass(frozen=True, slots=True, eq=False)
class Apply(Expr):
    """A row of `ops.OPS`. Every argument is evaluated."""

    op: str
    args: tuple[Expr, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Cast(Expr):
    value: Expr
    explicit: bool = False
    """A written cast or a declared type. An implicit one rounds to a narrow float only under `strict`."""


@dataclass(frozen=True, slots=True, eq=False)
class Bitcast(Expr):
    value: Expr


@dataclass(frozen=True, slots=True, eq=False)
class Branch(Expr):
    """The side not taken reads nothing and raises nothing."""

    condition: Expr
    then: Expr
    otherwise: Expr


@dataclass(frozen=True, slots=True, eq=False)
class Loop:
    """`for var in range(start, stop, step)`, and a filter that guards everything inside it."""

    var: str
    start: Expr
    stop: Expr
    """Both int64. They may use the variables of outer loops."""
    step: int = 1
    condition: Expr | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Reduce(Expr):
    """The body has the accumulator's type, which for `sum` and `prod` is never narrow.

    `argmax` and `argmin` have one loop and give its variable. `default` is evaluated only if there is no term.
    """

    kind: ReduceKind
    loops: tuple[Loop, ...]
    body: Expr
    default: Expr | None = None
    part: int = 0
    """Selects one of the `STATISTICS_PARTS`."""


@dataclass(frozen=True, slots=True, eq=False)
class Scan(Expr):
    """The running total of `body` along one of the stage's axes. Only as a stage's whole body, and never narrow."""

    axis: str
    body: Expr
    kind: ReduceKind = "sum"
    """Only lowering creates the other kinds: `prod`, `max` and `min`."""


@dataclass(frozen=True, slots=True, eq=False)
class Scatter(Expr):
    """For each `var` below `extent`, adds `body` to row `key`. Only as a stage's whole body, and never narrow.

    `key` uses `var` alone and may count from the end; `body` uses `var` and the stage's axes but the first.
    """

    var: str
    extent: Poly
    key: Expr
    body: Expr


@dataclass(frozen=True, slots=True, eq=False)
class Named(Expr):
    """The value of a stage that was inlined here. Only lowering makes these."""

    name: str
    value: Expr


@dataclass(frozen=True, slots=True, eq=False)
class Require(Expr):
    """`value`, and a fault unless `condition` holds. Only lowering makes these."""

    condition: Expr
    value: Expr
    fault: Diagnostic
    fast_path: tuple[Expr, ...] = ()
    """Optionally, a cheaper condition that implies `condition`, and a cheaper form of `value` for where it holds."""


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    name: str
    dtype: DType
    shape: tuple[Poly, ...]
    span: Span | None = field(default=None, kw_only=True)


@dataclass(frozen=True, slots=True, eq=False)
class Stage(Tensor):
    """`name[axes] = body`. A stage that the compiler adds has a dot in its name, as in `Y.max`."""

    axes: tuple[str, ...]
    body: Expr
    """Of the stage's dtype. No variable in it has the name of a size or of a variable around it."""
    schedule: tuple[Directive, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Program:
    inputs: tuple[Tensor, ...]
    stages: tuple[Stage, ...]
    """In dependency order. One that no output depends on is not evaluated, and raises nothing."""
    outputs: tuple[str, ...]
    """Names of stages or inputs."""
    sizes: Mapping[str, int | None]
    """Every size, with None for one that is not bound."""
    diagnostics: tuple[Diagnostic, ...] = ()
    """Notes and warnings."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in (*self.inputs, *self.stages)}

    def evaluate_shape(self, tensor: Tensor) -> tuple[int, ...]:
        """Return the shape of `tensor` as integers. Its sizes must be bound."""
        bound = {name: value for name, value in self.sizes.items() if value is not None}
        return tuple(extent.evaluate(bound) for extent in tensor.shape)
