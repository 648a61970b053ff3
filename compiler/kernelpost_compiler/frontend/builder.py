"""Accumulates the program's stages and notes, and generates names for axes, loops and intermediate stages.

Invariant: a generated name never collides with an identifier in the spec.
"""

from collections import Counter
from collections.abc import Iterable

from kernelpost_compiler.frontend.sizes import MAX_EXTENT, Shape, Sizes
from kernelpost_compiler.frontend.source import Source
from kernelpost_compiler.frontend.values import MAX_RANK, Term, Trait, Value, make_read_term
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Expr, Stage
from kernelpost_schemas.diagnostics import Diagnostic, Span, make_diagnostic, make_error
from kernelpost_schemas.dtypes import DTYPES_BY_NAME, DType

_MAX_NOTES = 20


class ProgramBuilder:
    """The program under construction."""

    def __init__(self, source: Source, sizes: dict[str, int | None]) -> None:
        self.source = source
        stems = {name.rstrip("0123456789") for name in source.names.difference(DTYPES_BY_NAME) if name[-1].isdigit()}
        self.sizes = Sizes(sizes, _make_unused_prefix("size", stems))
        self._axis_names = tuple(f"{_make_unused_prefix('i', stems)}{axis}" for axis in range(MAX_RANK))
        self._loop_prefix = _make_unused_prefix("k", stems)
        self.stages: list[Stage] = []
        self.notes: list[Diagnostic] = []
        self.rounded_tensors: set[str] = set()
        """The tensors whose values are already rounded to their dtype: inputs, and those with a declared type."""
        self.is_guarded = False
        """Whether the current expression is evaluated only under some condition at run time."""
        self._definition_name = ""
        self._name_counts: Counter[str] = Counter()

    def begin_definition(self, name: str) -> None:
        """Start the definition of `name`. Its intermediate stages are named `name.role`."""
        self._definition_name, self._name_counts, self.is_guarded = name, Counter(), False

    def create_loop_variable(self) -> str:
        """Return a loop variable name that is unused in the current definition."""
        self._name_counts[""] += 1
        return f"{self._loop_prefix}{self._name_counts[''] - 1}"

    def get_axis_names(self, rank: int) -> tuple[str, ...]:
        """Return the generated axis names of a stage of this `rank`."""
        return self._axis_names[:rank]

    def get_axis_position(self, rank: int) -> tuple[Poly, ...]:
        """Return the position at which a stage of this `rank` evaluates its body: one variable for each axis."""
        return tuple(map(Poly.of, self._axis_names[:rank]))

    def add_stage(self, role: str, shape: Shape, body: Expr, span: Span) -> Term:
        """Add a stage whose `body` is its element at `get_axis_position`, and return a term that reads it."""
        self.check_shape(shape, span)
        self._name_counts[role] += 1
        name = f"{self._definition_name}.{role}{self._name_counts[role] if self._name_counts[role] > 1 else ''}"
        self.stages.append(Stage(name, body.dtype, shape, self.get_axis_names(len(shape)), body, span=span))
        return make_read_term(self.stages[-1], span)

    def materialize_term(self, term: Term, role: str = "value") -> Term:
        """Return `term` as a read of a stored tensor, adding a stage unless it is one already."""
        if term.stored_tensor:
            return term
        self.require_whole_tensor(term)
        return self.add_stage(role, term.shape, term.get_element(self.get_axis_position(term.rank)), term.span)

    def materialize_if_computed(self, term: Term, role: str = "operand") -> Term:
        """Materialize `term` if reading it several times would repeat arithmetic or reshape indexing."""
        self.require_whole_tensor(term)
        return self.materialize_term(term, role) if term.traits & (Trait.COMPUTED | Trait.RESHAPED) else term

    def materialize_if_faulting(self, term: Term) -> Term:
        """Materialize `term` if it can raise a run-time error, so that errors in unread elements are still detected."""
        if Trait.CAN_FAIL in term.traits and not term.variables and not self.is_guarded:
            return self.materialize_term(term)
        return term

    def require_whole_tensor(self, term: Term) -> None:
        """Raise `shape-mismatch` if `term` depends on an index variable."""
        if term.variables:
            message = f"`{self.quote_value(term)}` depends on an index variable, and a whole tensor is needed here"
            hint = "compute it for all indices in a statement of its own, and index that"
            raise make_error("shape-mismatch", message, term.span, hint)

    def check_shape(self, shape: Iterable[Poly], span: Span) -> None:
        """Raise an error if an extent is negative or does not fit int64."""
        for extent in shape:
            value = self.sizes.evaluate(extent) or 0
            if value < 0:
                raise make_error("shape-mismatch", f"the extent {self.sizes.format_extent(extent)} is negative", span)
            if value > MAX_EXTENT:
                raise make_error("limit-exceeded", "an extent does not fit 64 bits", span)

    def add_note(self, note: Diagnostic) -> None:
        """Record a note or warning, up to `_MAX_NOTES`."""
        if len(self.notes) < _MAX_NOTES:
            self.notes.append(note)

    def add_promotion_note(self, operation: str, operand: Term, span: Span) -> None:
        """Note that `operation` converts the integer or bool `operand` to float32."""
        text = self.quote_value(operand)
        message = f"`{operation}` computes in float32, so the {operand.dtype} `{text}` is converted"
        self.add_note(
            make_diagnostic("note", "int-promoted", message, span, f"a cast chooses the type: `float64({text})`")
        )

    def suggest_integer(self, term: Term) -> str:
        """Return a hint for a `term` that must be an integer. A cast of `i / 2` would keep float32's rounding error."""
        if "/" in self.quote_value(term).replace("//", ""):
            return "`//` divides integers exactly, and `int64(...)` truncates a float"
        return self.source.suggest_cast(DType.INT64, term.span)

    def quote_value(self, value: Value) -> str:
        """Return the source text of `value` for a message."""
        return self.source.get_text(value.span)

    def describe_shape(self, term: Term) -> str:
        """Return a clause that gives the text and shape of `term`, as in "`A` has shape [n]"."""
        shape = f"has shape {self.sizes.format_shape(term.shape)}" if term.shape else "is a scalar"
        return f"`{self.quote_value(term)}` {shape}"


def _make_unused_prefix(prefix: str, stems: set[str]) -> str:
    """Extend `prefix` until it is not among `stems`, the spec's identifiers without their trailing digits."""
    while prefix in stems:
        prefix += "_"
    return prefix
