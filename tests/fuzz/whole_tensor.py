"""Generates random whole-tensor definitions."""

import math
from collections.abc import Sequence

from kernelpost_schemas.dtypes import DType
from tests.fuzz.expressions import ExpressionGenerator, format_cast, get_reduction_dtype, get_sum_dtype
from tests.fuzz.indexed import REDUCTIONS
from tests.fuzz.spec_builder import Dim, SpecBuilder, count_elements, make_constant_dim

type TypedExpression = tuple[str, DType, Sequence[Dim]]
"""The text, dtype and shape of an expression."""


class BroadcastGenerator(ExpressionGenerator):
    """Generates expressions whose first leaf has shape `dims` and whose other leaves broadcast to it."""

    def __init__(self, builder: SpecBuilder, dims: Sequence[Dim]) -> None:
        super().__init__(builder)
        self.dims, self.first_leaf = tuple(dims), None

    def generate_leaf(self, dtype: DType) -> str:
        builder, dims = self.builder, self.dims
        if self.first_leaf and builder.draw_bool(0.4):
            dims = tuple(
                make_constant_dim(1) if builder.draw_bool(0.3) else dim
                for dim in dims[builder.random.randint(0, len(dims)) :]
            )
        tensor = builder.choose_existing_tensor(lambda tensor: tensor.dims == dims) or builder.add_input(dtype, dims)
        self.first_leaf = self.first_leaf or tensor
        return format_cast(tensor.name, tensor.dtype, dtype)


def _generate_with_shape(builder: SpecBuilder, dtype: DType, dims: Sequence[Dim], depth: int | None = None) -> str:
    """Return an expression of shape `dims`, retrying until it contains the leaf that has that shape."""
    while True:
        generator = BroadcastGenerator(builder, dims)
        text = generator.generate_expression(
            dtype, builder.choose_option({0: 6, 1: 3, 2: 1}) if depth is None else depth
        )
        if generator.first_leaf.name in text.replace("(", " ").replace(")", " ").replace(",", " ").split():
            return text


def _generate_operand(
    builder: SpecBuilder, dtype: DType | None = None, min_rank: int = 1, depth: int | None = None
) -> TypedExpression:
    """Return an expression that usually has the shape of an existing tensor."""
    existing_tensor = builder.choose_existing_tensor(lambda tensor: len(tensor.dims) >= min_rank)
    dims = existing_tensor.dims if existing_tensor else builder.choose_dims()
    dims = dims if len(dims) >= min_rank else builder.choose_dims(min_rank)
    dtype = dtype or (existing_tensor.dtype if existing_tensor and builder.draw_bool(0.7) else builder.choose_dtype())
    return _generate_with_shape(builder, dtype, dims, depth), dtype, dims


def _choose_axis(builder: SpecBuilder, dims: Sequence[Dim]) -> tuple[int, int]:
    """Return an axis and the `axis` argument for it, which may be negative."""
    axis = len(dims) - 1 if builder.draw_bool(0.4) else builder.random.randrange(len(dims))
    return axis, axis - len(dims) * builder.draw_bool(0.3)


def generate_elementwise(builder: SpecBuilder) -> TypedExpression:
    return _generate_operand(builder, min_rank=0, depth=builder.choose_option((1, 2, 2, 3, 4)))


def generate_reduction(builder: SpecBuilder) -> TypedExpression:
    kind = builder.choose_option(REDUCTIONS | {"var": 1.5})
    text, dtype, dims = _generate_operand(builder, DType.BOOL if kind in ("any", "all") else None)
    axis, argument = _choose_axis(builder, dims)
    axes = [axis]
    if builder.draw_bool(0.25):
        axes, argument = range(len(dims)), None
    elif "arg" not in kind and builder.draw_bool(0.25):
        axes = argument = tuple(builder.random.sample(range(len(dims)), builder.random.randint(1, len(dims))))
    keepdims = builder.draw_bool(0.4)
    result_dims = [
        make_constant_dim(1) if index in axes else dim
        for index, dim in enumerate(dims)
        if keepdims or index not in axes
    ]
    return f"{kind}({text}, axis={argument}, keepdims={keepdims})", get_reduction_dtype(kind, dtype), result_dims


def generate_matmul(builder: SpecBuilder) -> TypedExpression:
    dtype = builder.choose_option({builder.choose_float_dtype(): 8, DType.INT8: 1, DType.UINT8: 0.3, DType.INT32: 0.5})
    left, _, dims = _generate_operand(builder, dtype, builder.choose_option((1, 2, 2, 2)))
    *batch, inner = dims
    other = builder.choose_dim([make_constant_dim(max(count_elements(batch), inner.value, count_elements(dims) // 16))])
    if builder.draw_bool(0.15):
        return f"({left} @ {_generate_with_shape(builder, dtype, [inner])})", get_sum_dtype(dtype), batch
    if builder.draw_bool(0.3):
        return (
            f"({left} @ {_generate_with_shape(builder, dtype, [other, inner])}.T)",
            get_sum_dtype(dtype),
            [*batch, other],
        )
    shared = (
        batch[:-1]
        if builder.draw_bool(0.5) and count_elements([*batch[:-1], inner, other]) <= builder.work_limit
        else []
    )
    return (
        f"({left} @ {_generate_with_shape(builder, dtype, [*shared, inner, other])})",
        get_sum_dtype(dtype),
        [*batch, other],
    )


def generate_normalization(builder: SpecBuilder) -> TypedExpression:
    text, dtype, dims = _generate_operand(builder, builder.choose_float_dtype())
    name = builder.choose_option(("softmax", "log_softmax", "layer_norm", "rms_norm"))
    if "softmax" in name:
        return f"{name}({text}, axis={_choose_axis(builder, dims)[1]})", dtype, dims
    vectors = [_generate_with_shape(builder, dtype, dims[-1:], 0) for _ in range(2 if name == "layer_norm" else 1)]
    return f"{name}({text}, {', '.join(vectors)}{builder.choose_option(('', ', eps=1e-3'))})", dtype, dims


def generate_cumsum(builder: SpecBuilder) -> TypedExpression:
    text, dtype, dims = _generate_operand(builder)
    return f"cumsum({text}, axis={_choose_axis(builder, dims)[1]})", get_sum_dtype(dtype), dims


def generate_transpose(builder: SpecBuilder) -> TypedExpression:
    text, dtype, dims = _generate_operand(builder, min_rank=2)
    if builder.draw_bool(0.5):
        return f"{text}.T", dtype, dims[::-1]
    order = tuple(builder.random.sample(range(len(dims)), len(dims)))
    return f"transpose({text}, {order})", dtype, [dims[axis] for axis in order]


def generate_reshape(builder: SpecBuilder) -> TypedExpression:
    text, dtype, dims = _generate_operand(builder)
    size = math.prod(dim.value for dim in dims)
    divisor = builder.choose_option([factor for factor in (1, 2, 3, 4, 7, 16) if size % factor == 0])
    target = builder.choose_option(
        (dims[::-1], [make_constant_dim(size)], [make_constant_dim(size // divisor), make_constant_dim(divisor)])
    )
    argument = [dim.text for dim in target]
    if size and builder.draw_bool(0.4):
        argument[builder.random.randrange(len(argument))] = "-1"
    return f"reshape({text}, ({', '.join(argument)},))", dtype, target


def generate_slice(builder: SpecBuilder) -> TypedExpression:
    text, dtype, dims = _generate_operand(builder)
    parts, result_dims = [], []
    for dim in dims:
        if len(dims) < 4 and builder.draw_bool(0.1):
            parts.append("None")
            result_dims.append(make_constant_dim(1))
        if builder.draw_bool(0.4):
            parts.append(":")
            result_dims.append(dim)
        elif dim.value and builder.draw_bool(0.15):
            parts.append(builder.choose_option(("0", "-1")))
        else:
            ends = [
                builder.choose_option(options)
                for options in ((None, 1, 2, -3), (None, None, -1, 5), (None, None, 2, 3, -1))
            ]
            parts.append(":".join("" if end is None else str(end) for end in ends))
            result_dims.append(make_constant_dim(len(range(dim.value)[slice(*ends)])))
    return f"{text}[{', '.join(parts)}]", dtype, result_dims


def generate_concat(builder: SpecBuilder) -> TypedExpression:
    text, dtype, dims = _generate_operand(builder)
    axis, argument = _choose_axis(builder, dims)
    extents = [builder.choose_dim(dims[:axis] + dims[axis + 1 :]) for _ in range(builder.choose_option((1, 1, 2)))]
    parts = [_generate_with_shape(builder, dtype, (*dims[:axis], extent, *dims[axis + 1 :])) for extent in extents]
    total = make_constant_dim(sum(dim.value for dim in (dims[axis], *extents)))
    return f"concat([{', '.join([text, *parts])}], axis={argument})", dtype, (*dims[:axis], total, *dims[axis + 1 :])


def generate_gather(builder: SpecBuilder) -> TypedExpression:
    text, dtype, (rows, *rest) = _generate_operand(builder)
    shape = [builder.choose_dim(rest)]
    shape += [builder.choose_dim([*rest, *shape])] if len(rest) < 3 and builder.draw_bool(0.3) else []
    return f"{text}[{builder.add_index_input(shape, rows).name}]", dtype, [*shape, *rest]


def generate_scatter_add(builder: SpecBuilder) -> TypedExpression:
    text, dtype, (length, *rest) = _generate_operand(builder)
    rows = builder.choose_dim(rest)
    return (
        f"scatter_add({text}, {builder.add_index_input([length], rows).name}, {rows.text})",
        get_sum_dtype(dtype),
        [rows, *rest],
    )


PRODUCTION_WEIGHTS = {
    generate_elementwise: 6,
    generate_reduction: 6,
    generate_matmul: 3,
    generate_normalization: 3,
    generate_cumsum: 2,
    generate_transpose: 2,
}
PRODUCTION_WEIGHTS |= {
    generate_reshape: 1,
    generate_slice: 2,
    generate_concat: 1,
    generate_gather: 1.5,
    generate_scatter_add: 1.5,
}


def define_whole_tensor(builder: SpecBuilder) -> None:
    text, dtype, dims = builder.choose_option(PRODUCTION_WEIGHTS)(builder)
    if dtype is not DType.BOOL and builder.draw_bool(0.25):
        operator = builder.choose_option("+-*")
        text = f"{text} {operator} {BroadcastGenerator(builder, dims).generate_second_operand(dtype, 1)}"
    name, annotation = builder.generate_name("Y"), ""
    if builder.draw_bool(0.25):
        dtype = builder.choose_float_dtype() if builder.draw_bool(0.3) else dtype
        annotation = f": {builder.format_type(dtype, dims)}"
    builder.add_definition(name, dtype, dims, f"{name}{annotation} = {text}")
