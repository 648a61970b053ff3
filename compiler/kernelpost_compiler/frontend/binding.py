"""Binds a spec's sizes from the job's `sizes` and the shapes of its input data.

Invariant: each size is bound once, from the first source that determines it. `check_input` reports any conflict.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

from kernelpost_compiler.frontend.errors import ErrorCollector, format_count
from kernelpost_compiler.frontend.sizes import MAX_EXTENT, Sizes, try_evaluate_poly
from kernelpost_compiler.frontend.statements import ParsedSpec
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Program, Tensor
from kernelpost_schemas.diagnostics import make_error


class SizeBinding:
    """The value of every size that the job determines."""

    def __init__(
        self,
        parsed_spec: ParsedSpec,
        inputs: Iterable[Tensor],
        sizes: Mapping[str, int],
        shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        self.values: dict[str, int] = {}
        self.unmatched_sizes: dict[str, int] = {}
        """The entries of `sizes` that name no size."""
        self._origins: dict[str, str] = {}
        """For each solved size, the input whose shape determined it."""
        self._names, self._shapes = parsed_spec.source.names, shapes
        for name, value in sizes.items():
            if not 0 <= value <= MAX_EXTENT:
                code = "shape-mismatch" if value < 0 else "limit-exceeded"
                raise make_error(code, f"the size `{name}` must be from 0 to 2^63 - 1", parsed_spec.sizes.get(name))
            is_size = name in self._names and name not in parsed_spec.defined and name not in parsed_spec.declared
            (self.values if is_size else self.unmatched_sizes)[name] = value
        self._solve_sizes(inputs)

    def _solve_sizes(self, inputs: Iterable[Tensor]) -> None:
        """Solve each `dim == extent` once it has one unknown size left, starting with dims that are a plain name."""
        equations = [
            (dim, extent, tensor_name.name)
            for tensor_name in inputs
            if tensor_name.name in self._shapes and len(self._shapes[tensor_name.name]) == len(tensor_name.shape)
            for dim, extent in zip(tensor_name.shape, self._shapes[tensor_name.name], strict=True)
            if dim.symbols <= self._names
        ]
        equations_by_size = defaultdict(list)
        for equation in equations:
            for name in equation[0].symbols:
                equations_by_size[name].append(equation)
        worklist = deque(sorted(equations, key=lambda equation: equation[0].name is None))
        while worklist:
            dim, extent, tensor_name = worklist.popleft()
            unknown = [name for name in dim.symbols if name not in self.values]
            if len(unknown) == 1 and (value := self._solve_linear_dim(dim, unknown[0], extent)) is not None:
                self.values[unknown[0]], self._origins[unknown[0]] = value, tensor_name
                worklist.extend(equations_by_size[unknown[0]])

    def _solve_linear_dim(self, dim: Poly, name: str, extent: int) -> int | None:
        """Return the value of the size `name` that brings `dim` closest to `extent`, or None unless `dim` is linear."""
        coefficient = dim.get_coefficient(name)
        if coefficient is None:
            return None
        slope, offset = (
            try_evaluate_poly(coefficient, self.values),
            try_evaluate_poly(dim - coefficient * Poly.of(name), self.values),
        )
        return max((extent - offset) // slope, 0) if slope and offset is not None else None

    def check_input(self, tensor: Tensor, sizes: Sizes) -> None:
        """Raise `shape-mismatch` if the data for `tensor` does not match its declared shape."""
        data_shape = self._shapes.get(tensor.name)
        if data_shape is None:
            return
        if len(data_shape) != len(tensor.shape):
            axes = format_count(len(tensor.shape), "axis", "axes")
            message = _format_shape_conflict(tensor, data_shape)
            raise make_error("shape-mismatch", message, tensor.span, f"it needs {axes}, one for each dim")
        for dim, extent in zip(tensor.shape, data_shape, strict=True):
            if sizes.evaluate(dim) in (extent, None):
                continue
            message = _format_shape_conflict(tensor, data_shape)
            bound_sizes = [name for name in sorted(dim.symbols) if dim.name or self._origins.get(name) != tensor.name]
            if bound_sizes:
                message += f", and {', '.join(map(self._describe_origin, bound_sizes))}"
            elif dim.symbols:
                message += f", and no size makes {dim} equal {extent}"
            hint = "axes that may differ need sizes of their own" if bound_sizes else None
            raise make_error("shape-mismatch", message, tensor.span, hint)

    def _describe_origin(self, size: str) -> str:
        """Return the value of `size` and where it came from, for a message."""
        origin = f"`{self._origins[size]}`" if size in self._origins else 'the job\'s "sizes"'
        return f"{size} = {self.values[size]} from {origin}"


def _format_shape_conflict(tensor: Tensor, data_shape: tuple[int, ...]) -> str:
    dims = f"[{', '.join(map(str, tensor.shape))}]" if tensor.shape else ""
    return f"`{tensor.name}` is declared as {tensor.dtype}{dims}, but its data has shape {list(data_shape)}"


def require_bound_sizes(program: Program) -> None:
    """Raise `shape-mismatch` for each size that has no value."""
    unbound = [name for name, value in program.sizes.items() if value is None]
    if not unbound:
        return
    tensors = (*program.inputs, *program.stages)
    spans = {name: tensor.span for tensor in reversed(tensors) for dim in tensor.shape for name in dim.symbols}
    errors = ErrorCollector()
    for name in unbound:
        hint = f'give it in the job: "sizes": {{"{name}": 1024}}'
        errors.add(make_error("shape-mismatch", f"nothing gives the size `{name}` a value", spans.get(name), hint))
    errors.raise_errors()
