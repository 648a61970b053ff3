"""Generates random indexed definitions and their schedules."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kernelpost_schemas.dtypes import DType
from tests.fuzz.expressions import ExpressionGenerator, Production, format_cast, get_reduction_dtype
from tests.fuzz.spec_builder import Dim, SpecBuilder, Tensor, count_elements, make_constant_dim

REDUCTIONS = {"sum": 10, "max": 3, "min": 2, "mean": 2, "prod": 1, "argmax": 1.5, "argmin": 1, "any": 1, "all": 1}


class IndexedGenerator(ExpressionGenerator):
    def __init__(self, builder: SpecBuilder, dims: Sequence[Dim]) -> None:
        super().__init__(builder)
        self.axes = dict(zip("ijkl", dims, strict=False))
        self.variables = dict(self.axes)
        """The exclusive upper bound of each index variable in scope."""
        self.innermost: list[str] = []

    def get_production_weights(self, dtype: DType) -> dict[Production, float]:
        return super().get_production_weights(dtype) | {
            self.generate_conditional: 2,
            self.generate_padded_read: 1.5,
            self.generate_reduction: 3,
        }

    def generate_leaf(self, dtype: DType) -> str:
        builder = self.builder
        if self.variables and builder.draw_bool(0.04):
            return f"{dtype}({self.generate_index_expression()})"
        tensor = builder.choose_existing_tensor(
            lambda tensor: all(dim.value or dim in self.variables.values() for dim in tensor.dims)
        )
        if tensor is None or (tensor.dtype is not dtype and builder.draw_bool(0.4)):
            names = [name for name in self.variables if builder.draw_bool(0.9 if name in self.innermost else 0.7)]
            if builder.draw_bool(0.3):
                builder.random.shuffle(names)
            dims = [self.variables[name] for name in names]
            if dims and builder.draw_bool(0.1) and (other := builder.choose_dim(dims[1:])).value:
                dims[0] = other
            tensor = builder.add_input(dtype, dims)
        return format_cast(self.generate_read(tensor), tensor.dtype, dtype)

    def generate_read(self, tensor: Tensor) -> str:
        indices = []
        for dim in tensor.dims:
            indices.append(self.generate_index(dim, indices))
        return f"{tensor.name}[{', '.join(indices)}]" if indices else tensor.name

    def generate_index(self, dim: Dim, previous_indices: Sequence[str]) -> str:
        builder = self.builder
        candidates = [name for name, extent in self.variables.items() if extent == dim]
        if candidates and (builder.draw_bool(0.85) or not dim.value):
            unused = [name for name in candidates if name not in previous_indices] or candidates
            name = (
                unused[-1]
                if unused[-1] in self.innermost and builder.draw_bool(0.7)
                else builder.choose_option(unused[:2])
            )
            shifted = (
                f"{name} {builder.choose_option('+-')} 1"
                if builder.should_allow_fault()
                else f"({name} + 1) % ({dim.text})"
            )
            return builder.choose_option({name: 20, f"{dim.text} - 1 - {name}": 1, f"{name} // 2": 1, shifted: 1})
        if not self.variables or builder.draw_bool(0.2):
            return str(builder.choose_option((0, -1, dim.value - 1, dim.value // 2)))
        if builder.draw_bool(0.5):
            names = builder.random.sample(
                list(self.variables), min(len(self.variables), builder.choose_option((1, 1, 2)))
            )
            return f"{builder.add_index_input([self.variables[name] for name in names], dim).name}[{', '.join(names)}]"
        value = self.generate_index_expression()
        return builder.choose_option((f"({value}) % ({dim.text})", f"min(max({value}, 0), {dim.text} - 1)"))

    def generate_index_expression(self) -> str:
        a, b = (self.builder.choose_option(list(self.variables)) for _ in range(2))
        size = self.builder.choose_option(self.builder.sizes).text
        return self.builder.choose_option(
            (a, f"{a} + {b}", f"2 * {a} + 1", f"{a} - {b} - 3", f"{a} * {size} + {b}", f"{a} // 3")
        )

    def generate_condition(self, depth: int) -> str:
        if not self.variables or self.builder.draw_bool(0.5):
            return self.generate_expression(DType.BOOL, depth)
        a, b = (self.builder.choose_option(list(self.variables)) for _ in range(2))
        return self.builder.choose_option(
            (f"{a} <= {b}", f"{a} % 3 != 1", f"1 <= {a} < 6", f"{a} > 0 and {b} != 2", f"{a} == {b}")
        )

    def generate_conditional(self, dtype: DType, depth: int) -> str:
        true_value, false_value = self.generate_operands(dtype, depth, 2)
        return f"({true_value} if {self.generate_condition(depth)} else {false_value})"

    def generate_padded_read(self, dtype: DType, depth: int) -> str:
        """Return a read that is in bounds only under the condition that guards it."""
        builder = self.builder
        if not self.variables:
            return self.generate_leaf(dtype)
        name, *others = builder.random.sample(list(self.variables), min(len(self.variables), 2))
        dims = [self.variables[other] for other in others]
        dim, multiplier = builder.choose_dim(dims), builder.choose_option(("", "", "2 * "))
        index = f"{multiplier}{name} {builder.choose_option('+-')} {builder.choose_option('0123')}"
        read = f"{builder.add_input(dtype, [*dims, dim]).name}[{', '.join([*others, index])}]"
        return f"({read} if 0 <= {index} < {dim.text} else {self.generate_second_operand(dtype, depth)})"

    @contextmanager
    def open_loops(self, loop_count: int, requires_nonempty: bool) -> Iterator[str]:
        """Bring `loop_count` reduction variables into scope, and yield their `for` and `if` clauses."""
        builder, outer_variables, outer_innermost = self.builder, dict(self.variables), self.innermost
        clauses, self.innermost = [], []
        for _ in range(loop_count):
            name, dim = f"r{len(self.variables)}", builder.choose_dim(self.variables.values())
            dim = make_constant_dim(2) if requires_nonempty and not dim.value else dim
            bounds = dim.text
            if not requires_nonempty and builder.draw_bool(0.3):
                bounds = self.generate_range_arguments(dim)
            self.variables[name] = dim
            self.innermost.append(name)
            clauses.append(f"for {name} in range({bounds})")
            if not requires_nonempty and builder.draw_bool(0.15):
                clauses.append(f"if {self.generate_condition(1)}")
        yield " ".join(clauses)
        self.variables, self.innermost = outer_variables, outer_innermost

    def generate_range_arguments(self, dim: Dim) -> str:
        """Return `range` arguments with a start, a step or a bound that depends on an index or a tensor."""
        builder, end = self.builder, dim.text
        options = [f"1, {end}", f"0, {end}, 2", f"{end} - 1, -1, -1", f"{end} - 1, 0, -3"]
        if self.variables:
            name = builder.choose_option(list(self.variables))
            options += [f"min({name} + 1, {end})", f"{name}, {end}", f"max({name} - 2, 0), min({name} + 3, {end})"]
            if builder.draw_bool(0.3):
                rows = self.variables[name]
                row_offsets = sorted(builder.rng.integers(0, dim.value + 1, rows.value + 1))
                pointers = builder.add_input(DType.INT32, [Dim(f"{rows.text} + 1", rows.value + 1)], row_offsets).name
                return f"{pointers}[{name}], {pointers}[{name} + 1]"
        return builder.choose_option(options)

    def generate_reduction(self, dtype: DType, depth: int) -> str:
        builder, kind = self.builder, self.builder.choose_option(REDUCTIONS)
        if len(self.variables) > 5:
            return self.generate_leaf(dtype)
        operand_dtype = (
            DType.BOOL if kind in ("any", "all") else dtype if builder.draw_bool(0.8) else builder.choose_dtype()
        )
        has_default = kind in ("max", "min") and operand_dtype is not DType.BOOL and builder.draw_bool(0.5)
        requires_nonempty = (
            kind in ("max", "min", "argmax", "argmin") and not has_default and not builder.should_allow_fault()
        )
        with self.open_loops(
            1 if "arg" in kind else builder.choose_option({1: 6, 2: 2, 3: 0.5}), requires_nonempty
        ) as clauses:
            if kind in ("sum", "mean") and operand_dtype is not DType.BOOL and builder.draw_bool(0.5):
                left = self.generate_expression(operand_dtype, depth - 1)
                term = f"{left} * {self.generate_expression(operand_dtype, 0)}"
            else:
                term = self.generate_expression(operand_dtype, depth)
        generator = f"{term} {clauses}"
        text = (
            f"{kind}(({generator}), default={self.generate_default(operand_dtype)})"
            if has_default
            else f"{kind}({generator})"
        )
        return format_cast(text, get_reduction_dtype(kind, operand_dtype), dtype)

    def generate_default(self, dtype: DType) -> str:
        return self.generate_literal(dtype) if self.builder.draw_bool(0.5) else self.generate_leaf(dtype)


def define_indexed(builder: SpecBuilder) -> None:
    dtype, is_reduction = builder.choose_dtype(), builder.draw_bool(0.4)
    dims = builder.choose_dims(work_factor=builder.choose_option((1, 8, 64)) if is_reduction else 1)
    generator, depth = IndexedGenerator(builder, dims), builder.choose_option((0, 1, 1, 2, 2, 3))
    body = (
        generator.generate_reduction(dtype, min(depth, 2))
        if is_reduction
        else generator.generate_expression(dtype, depth)
    )
    _add_indexed_definition(builder, generator.axes, dtype, body)


def define_matmul(builder: SpecBuilder) -> None:
    dtype = builder.choose_option({builder.choose_float_dtype(): 6, DType.INT8: 1})
    rows, columns, inner = _choose_matmul_dims(builder)
    batch = (
        [builder.choose_dim([rows, columns, make_constant_dim(inner.value // 16)])] if builder.draw_bool(0.2) else []
    )
    generator = IndexedGenerator(builder, [*batch, rows, columns])
    *outer, i, j = generator.axes
    extents, factors = generator.axes | {"r": inner}, []
    for pair in ([i, "r"], ["r", j]):
        names = (outer if builder.draw_bool(0.7) else []) + (pair[::-1] if builder.draw_bool(0.35) else pair)
        dims = tuple(extents[name] for name in names)
        tensor = builder.choose_existing_tensor(
            lambda tensor, dims=dims: tensor[1:] == (dtype, dims)
        ) or builder.add_input(dtype, dims)
        factors.append(f"{tensor.name}[{', '.join(names)}]")
    body, result_dtype = f"sum({' * '.join(factors)} for r in range({inner.text}))", get_reduction_dtype("sum", dtype)
    if builder.draw_bool(0.5):
        body = (
            f"{builder.choose_option(('relu', 'abs', ''))}({body} + {generator.generate_expression(result_dtype, 0)})"
        )
    _add_indexed_definition(builder, generator.axes, result_dtype, body)


def _choose_matmul_dims(builder: SpecBuilder) -> tuple[Dim, Dim, Dim]:
    rows, columns = builder.choose_dims(2)
    return rows, columns, builder.choose_dim([rows, make_constant_dim(max(columns.value // 16, 1))])


def define_convolution(builder: SpecBuilder) -> None:
    dtype, filter_size, stride = (
        builder.choose_float_dtype(),
        builder.choose_option((1, 2, 3, 3)),
        builder.choose_option((1, 1, 2)),
    )
    height, width, channels, filters = builder.choose_dims(4, work_factor=2)
    batch, pad = make_constant_dim(builder.choose_option((1, 2))), filter_size // 2
    image = builder.add_input(dtype, [batch, channels, height, width]).name
    weights = builder.add_input(
        dtype, [filters, channels, make_constant_dim(filter_size), make_constant_dim(filter_size)]
    ).name
    y, x = f"{stride} * k + u - {pad}", f"{stride} * l + v - {pad}"
    body = (
        f"sum({image}[i, c, {y}, {x}] * {weights}[j, c, u, v] for c in range({channels.text}) "
        f"for u in range({filter_size}) for v in range({filter_size}) "
        f"if 0 <= {y} < {height.text} and 0 <= {x} < {width.text})"
    )
    output_dims = [Dim(f"{dim.text} // 2", dim.value // 2) if stride == 2 else dim for dim in (height, width)]
    _add_indexed_definition(builder, dict(zip("ijkl", [batch, filters, *output_dims], strict=True)), dtype, body)


def _add_indexed_definition(builder: SpecBuilder, axes: dict[str, Dim], dtype: DType, body: str) -> None:
    name, dims = builder.generate_name("Y"), tuple(axes.values())
    lines = [f"{name}[{', '.join(axes)}] = {body}" if axes else f"{name} = {body}"]
    if axes:
        is_typed = builder.draw_bool(0.4)
        dtype = builder.choose_float_dtype() if is_typed and builder.draw_bool(0.2) else dtype
        shape = ", ".join(dim.text for dim in dims)
        lines.insert(0, f"{name}: {builder.format_type(dtype, dims) if is_typed else f'auto[{shape}]'}")
        if builder.draw_bool(0.2):
            lines += _generate_schedule(builder, name, {axis: dim.value for axis, dim in axes.items()})
    builder.add_definition(name, dtype, dims, *lines)


def _generate_schedule(builder: SpecBuilder, name: str, extents: dict[str, int]) -> list[str]:
    """Split, fuse and reorder the loops, then bind, unroll or vectorize some within every device's limits."""
    lines, order = [], list(extents)
    for _ in range(builder.choose_option((0, 1, 1, 2, 3))):
        index, action = (
            builder.random.randrange(len(order)),
            builder.choose_option({"split": 3, "fuse": 1, "reorder": 1}),
        )
        if action == "split":
            outer, inner, factor = (
                builder.generate_name("s"),
                builder.generate_name("s"),
                builder.choose_option((1, 2, 3, 4, 8, 16, 32, 50)),
            )
            lines.append(f"{outer}, {inner} = {name}.split({order[index]}, {factor})")
            extents |= {outer: -(-extents[order[index]] // factor), inner: factor}
            order[index : index + 1] = outer, inner
        elif action == "fuse" and index + 1 < len(order):
            fused = builder.generate_name("s")
            lines.append(f"{fused} = {name}.fuse({order[index]}, {order[index + 1]})")
            extents[fused] = extents[order[index]] * extents[order[index + 1]]
            order[index : index + 2] = [fused]
        elif len(order) > 1:
            builder.random.shuffle(order)
            lines.append(f"{name}.reorder({', '.join(order)})")
    inner_loops = {line.split(" = ")[0].partition(", ")[2] for line in lines}
    free_axes, thread_dims = {"blockIdx": list("xyz"), "threadIdx": list("xyz")}, []
    for loop in order:
        action, extent = (
            builder.choose_option(("blockIdx", "threadIdx", "threadIdx", "unroll", "vectorize", None)),
            extents[loop],
        )
        is_within_limits = (
            extent <= 65535
            if action == "blockIdx"
            else extent <= 64 and count_elements([*thread_dims, make_constant_dim(extent)]) <= 256
        )
        if free_axes.get(action) and is_within_limits:
            thread_dims += [make_constant_dim(extent)] * (action == "threadIdx")
            lines.append(f'{name}.bind({loop}, "{action}.{free_axes[action].pop(builder.choose_option((0, 0, -1)))}")')
        elif loop in inner_loops and action == "unroll" and extent <= 8:
            lines.append(f"{name}.unroll({loop})")
        elif loop in inner_loops and action == "vectorize" and loop == order[-1] and extent in (2, 4, 8, 16):
            lines.append(f"{name}.vectorize({loop})")
    return lines
