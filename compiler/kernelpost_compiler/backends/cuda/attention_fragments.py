"""The online softmax on tensor-core accumulator fragments, and the operands, of both CUDA attention templates.

`mma.sync` and `wgmma` share one layout: register `4 * j + 2 * h + e` of a lane is row `lane // 4 + 8 * h` of its warp's
16 rows, and column `8 * j + 2 * (lane % 4) + e`. Packed in pairs, scores are also the left operand of the next product.

Invariant: unless the spec rounds the probabilities, their terms keep 8 more bits than the widest float output has.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from kernelpost_compiler.analysis.attention import Attention
from kernelpost_compiler.analysis.contraction import get_narrow_source
from kernelpost_compiler.backends.cuda.ptx import approximate_exp2, pack_pair, unpack_pair
from kernelpost_compiler.backends.cuda.tensor_maps import BATCH, COLUMN, ROW
from kernelpost_compiler.backends.gpu.all_reduce import WARP_SIZE, shuffle_xor
from kernelpost_compiler.integer_math import ceildiv
from kernelpost_compiler.ir.access import get_read_offset
from kernelpost_compiler.ir.exprs import apply, index, read, substitute_variables, zero
from kernelpost_compiler.ir.poly import ZERO, Poly
from kernelpost_compiler.ir.tensor import Branch, Expr, Index, Program, Read, Tensor
from kernelpost_compiler.ir.values import Value, Var, call, constant, fma
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.templates.attention import LOWEST_SCORE, AttentionTemplate, QueryTile, ResultLayout, RowResult
from kernelpost_schemas.dtypes import DType

WARP_ROWS = 16
CHUNK_ELEMENTS = 8
"""The elements in 16 bytes, which is the unit of every asynchronous copy."""
MAX_APPROXIMATE_BITS = 19
"""The bits of a probability that `ex2.approx` of a rounded, offset argument is accurate to."""
_SIGNIFICAND_BITS = {DType.FLOAT16: 11, DType.BFLOAT16: 8, DType.FLOAT32: 24, DType.FLOAT64: 53}


class ProbabilityFormat(NamedTuple):
    """A probability times `2 ** exponent_offset`, as the sum of `term_count` values of `dtype`."""

    dtype: DType
    term_count: int
    exponent_offset: int
    is_approximate: bool


def choose_probability_format(
    attention: Attention, program: Program, lowering: LoweringContext
) -> ProbabilityFormat | None:
    """Return how tensor cores carry the probabilities, or None if they cannot compute `attention`."""
    sources = [get_narrow_source(operand) for operand in (attention.query, attention.key, attention.softmax.value)]
    dtype, *others = {source.dtype if source else None for source in sources}
    rounding = attention.softmax.probability_type
    if dtype is None or others or rounding not in (None, dtype):
        return None
    # The offset keeps small probabilities out of float16's subnormals, and out of the range that `ex2.approx` flushes.
    offset = 15 if dtype is DType.FLOAT16 else 24
    if rounding:
        return ProbabilityFormat(dtype, 1, 0 if dtype is DType.FLOAT16 else offset, True)
    output_types = {lowering.tensors[name].dtype for name in program.outputs if lowering.tensors[name].dtype.is_float}
    if dtype is DType.FLOAT16 and not output_types <= {dtype, DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2}:
        return None  # such an output can hold probabilities that are below the range of float16 terms
    bits = min(24, 8 + max((_SIGNIFICAND_BITS.get(item, 4) for item in output_types), default=24))
    return ProbabilityFormat(dtype, ceildiv(bits, _SIGNIFICAND_BITS[dtype]), offset, bits <= MAX_APPROXIMATE_BITS)


class OperandMatrix(NamedTuple):
    """The queries, keys or values in global memory."""

    tensor: Tensor
    offset: Poly
    """Of an element, in terms of `BATCH`, `ROW` and `COLUMN`."""
    row_count: Poly
    column_count: Poly


def plan_operands(template: AttentionTemplate, can_copy: Callable[[OperandMatrix], object]) -> list[OperandMatrix]:
    """Return the queries, keys and values: in place where `can_copy` accepts that, and otherwise as packed copies."""
    attention, lowering = template.attention, template.lowering
    row, column = Poly.of(ROW), Poly.of(COLUMN)
    values = template.make_point(Poly.of(BATCH), row, row, column).values

    def plan_operand(name: str, operand: Expr, row_count: Poly, column_count: Poly) -> OperandMatrix:
        source = get_narrow_source(operand)
        assert source, "a tensor-core operand must be widened from float16 or bfloat16"
        if isinstance(source, Read) and all(isinstance(item, Index) for item in source.indices):
            tensor = lowering.tensors[source.tensor]
            offset = lowering.sizes.recombine_divmod(get_read_offset(source, tensor).substitute(values))
            if can_copy(matrix := OperandMatrix(tensor, offset, row_count, column_count)):
                return matrix
        axes = {
            axis: extent for axis, extent in template.get_used_axes(source).items() if axis in attention.batch.names
        }
        packed_row, packed_column = Poly.of("attention.row"), Poly.of("attention.column")
        packed_values = template.make_point(ZERO, packed_row, packed_row, packed_column).values
        body = substitute_variables(source, {axis: packed_values[axis] for axis in packed_values.keys() - axes.keys()})
        if lowering.sizes(column_count) % CHUNK_ELEMENTS:
            body = Branch(body.dtype, apply("lt", index(packed_column), index(column_count)), body, zero(body.dtype))
        width = column_count.ceildiv(CHUNK_ELEMENTS) * CHUNK_ELEMENTS
        stage = template.add_temporary(name, {**axes, "attention.row": row_count, "attention.column": width}, body)
        offset = get_read_offset(read(stage, (*axes, row, column)), stage).substitute(values)
        return OperandMatrix(stage, lowering.sizes.recombine_divmod(offset), row_count, width)

    return [
        plan_operand("queries", attention.query, attention.queries.count, attention.depth),
        plan_operand("keys", attention.key, attention.key_count, attention.depth),
        plan_operand("values", attention.softmax.value, attention.key_count, attention.columns.count),
    ]


class FragmentSoftmax:
    """One lane's registers for a tile of queries, and the steps of the online softmax on them."""

    def __init__(
        self,
        template: AttentionTemplate,
        probability_format: ProbabilityFormat,
        tile: QueryTile,
        thread: Poly,
        width: int,
    ) -> None:
        """`thread` counts the threads that compute `tile`. `width` is the padded number of columns."""
        self._template, self._emitter, self._format, self._tile = template, template.emitter, probability_format, tile
        first_row = tile.first_query + thread // WARP_SIZE * WARP_ROWS + thread % WARP_SIZE // 4
        self._first_row, self._first_column = template.bind_index("row", first_row), thread % 4 * 2
        self.scores = self._declare_registers("score", template.tile_keys // 2)
        self.totals = self._declare_registers("total", width // 2)
        self.probabilities = [
            self._declare_registers("pair", template.tile_keys // 4, DType.UINT32)
            for _ in range(probability_format.term_count)
        ]
        """For each term, four registers per 16 keys."""
        self._row_max = self._declare_registers("row_max", 2, initial=LOWEST_SCORE)
        self._row_sum = self._declare_registers("row_sum", 2)
        self._corrections = self._declare_registers("correction", 2)

    def _declare_registers(self, hint: str, count: int, dtype: DType = DType.FLOAT32, initial: float = 0) -> list[Var]:
        return [self._emitter.declare_variable(hint, constant(initial, dtype)) for _ in range(count)]

    def _get_row(self, half: Poly) -> Poly:
        return self._first_row + half * 8

    def _get_column(self, position: Poly) -> Poly:
        """Return the column of the register at `position` among those of one row."""
        return self._first_column + position // 2 * 8 + position % 2

    def _combine_pairwise(self, op: str, values: Sequence[Value]) -> Value:
        """Combine `values` in four independent chains."""
        chains = [reduce(lambda a, b: self._emitter.let(op, call(op, a, b)), values[start::4]) for start in range(4)]
        return self._emitter.let(op, call(op, call(op, *chains[:2]), call(op, *chains[2:])))

    def _reduce_across_row(self, op: str, value: Value) -> Value:
        for distance in (1, 2):
            other = self._emitter.let("other", shuffle_xor(value, constant(distance, DType.INT32)))
            value = self._emitter.let(op, call(op, value, other))
        return value

    def emit_weights(self, first_key: Poly) -> None:
        """Turn the dot products in `scores` into weights, and update the rows' maxima and sums."""
        template, emitter = self._template, self._emitter
        for is_masked in template.iter_mask_cases(self._tile, first_key):
            for half in range(2):
                for position, score in enumerate(_select_row(self.scores, half)):
                    row, key = self._get_row(Poly.of(half)), first_key + self._get_column(Poly.of(position))
                    if (value := template.emit_score(self._tile, row, key, score, is_masked)) is not score:
                        emitter.assign(score, value)
        for half, (row_max, row_sum) in enumerate(zip(self._row_max, self._row_sum, strict=True)):
            scores = _select_row(self.scores, half)
            new_max = self._reduce_across_row("maximum", self._combine_pairwise("maximum", [row_max, *scores]))
            emitter.assign(self._corrections[half], template.emit_weight(row_max, new_max))
            emitter.assign(row_max, new_max)
            for score in scores:
                emitter.assign(score, self._emit_scaled_weight(score, new_max))
            emitter.assign(row_sum, fma(row_sum, self._corrections[half], self._combine_pairwise("add", scores)))

    def _emit_scaled_weight(self, score: Value, row_max: Value) -> Value:
        offset = self._format.exponent_offset
        if not self._format.is_approximate:
            return self._template.emit_weight(score, row_max) * 2.0**offset
        # Subtracting first keeps the largest weight exact for scores of any magnitude.
        return approximate_exp2(fma(score - row_max, self._template.emit_scale(math.log2(math.e)), offset))

    def emit_probabilities(self) -> None:
        """Rescale `totals` to the new maxima, and split the weights in `scores` into `probabilities`."""
        emitter, dtype = self._emitter, self._format.dtype
        for half, correction in enumerate(self._corrections):
            for total in _select_row(self.totals, half):
                emitter.assign(total, total * correction)
        for pair_index, terms in enumerate(zip(*self.probabilities, strict=True)):
            pair: Sequence[Value] = self.scores[2 * pair_index : 2 * pair_index + 2]
            for term in terms:
                emitter.assign(term, pack_pair(pair[0], pair[1], dtype))
                if term is not terms[-1]:
                    pair = [emitter.let("rest", pair[half] - unpack_pair(term, half, dtype)) for half in range(2)]

    def emit_results(self) -> None:
        rows = [
            RowResult(row_max, self._reduce_across_row("add", row_sum), _select_row(self.totals, half))
            for half, (row_max, row_sum) in enumerate(zip(self._row_max, self._row_sum, strict=True))
        ]
        self._template.emit_results(self._tile, rows, ResultLayout(self._get_row, self._get_column, 2))


def _select_row(registers: Sequence[Var], half: int) -> list[Var]:
    return [register for position, register in enumerate(registers) if position // 2 % 2 == half]
