"""The data that defines a tensor, without the operators that trace new tensors.

Invariant: a definition refers only to tensors that existed before it, so definitions form an acyclic graph.
"""

from collections.abc import Sequence

from kernelpost.te.expr import Expr, IterVar, Named, ReduceAxis
from kernelpost.te.protocols import IdentityList
from kernelpost.te.shape import Extent


class TensorDefinition(Named):
    """A placeholder, which has a `placeholder_dtype`, or a computed tensor, which has a `body` over its `axis`."""

    def __init__(
        self,
        name: str,
        shape: tuple[Extent, ...],
        *,
        placeholder_dtype: str | None = None,
        axis: Sequence[IterVar] = (),
        body: Expr | None = None,
    ) -> None:
        self.name = str(name)
        self.shape = shape
        self.placeholder_dtype = placeholder_dtype
        self.axis = IdentityList(axis)
        self.body = body
        self.declares_shape = True
        """If false, the spec omits the shape, so the compiler infers it and checks that the operands agree."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def reduce_axis(self) -> list[ReduceAxis]:
        """The reduction loops in the body."""
        return self._find_references(ReduceAxis)

    @property
    def input_tensors(self) -> list[TensorDefinition]:
        """The tensors that the body reads."""
        return self._find_references(TensorDefinition)

    def _find_references[Kind](self, kind: type[Kind]) -> list[Kind]:
        return IdentityList([] if self.body is None else self.body.find_references(kind))
