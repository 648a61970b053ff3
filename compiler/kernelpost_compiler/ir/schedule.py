"""A user's schedule: directives on a stage's loops, applied in order."""

from dataclasses import dataclass, field
from typing import Literal

from kernelpost_schemas.diagnostics import Span


@dataclass(frozen=True, slots=True)
class Directive:
    span: Span | None = field(default=None, kw_only=True)


@dataclass(frozen=True, slots=True)
class Split(Directive):
    """The loop becomes `outer`, and in it `inner` of extent `factor`, which need not divide."""

    loop: str
    factor: int
    outer: str
    inner: str


@dataclass(frozen=True, slots=True)
class Fuse(Directive):
    """Two loops, the second directly inside the first, become one."""

    outer: str
    inner: str
    fused: str


@dataclass(frozen=True, slots=True)
class Reorder(Directive):
    """These loops take this order, in the places that they held."""

    loops: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Bind(Directive):
    loop: str
    level: Literal["blockIdx", "threadIdx"]
    dimension: int
    """0, 1 or 2 for x, y or z."""


@dataclass(frozen=True, slots=True)
class Unroll(Directive):
    loop: str


@dataclass(frozen=True, slots=True)
class Vectorize(Directive):
    loop: str
