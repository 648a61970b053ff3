"""Packs part of an operand into a small dense matrix of words, whatever its layout, type and expression.

Invariant: packing reads only elements inside the operand. Positions past its edge are zero or repeat the last row.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from kernelpost_compiler.analysis.contraction import AxisGroup, Operand, get_operand_stride
from kernelpost_compiler.backends.cpu.matmul.arithmetic import Arithmetic, BfloatPairs
from kernelpost_compiler.backends.cpu.matmul.blocking import MAX_DEPTH
from kernelpost_compiler.backends.cpu.register_transpose import transpose_vectors
from kernelpost_compiler.emit.stages import Emitter
from kernelpost_compiler.integer_math import ceildiv, floor_power_of_two
from kernelpost_compiler.ir.lanes import get_lane_index
from kernelpost_compiler.ir.poly import ONE, ZERO, Poly, unflatten_index
from kernelpost_compiler.ir.values import Buffer, Value, constant, where
from kernelpost_compiler.templates.domain import get_vector_start
from kernelpost_compiler.templates.matmul import MatmulTemplate

type _TermIndexer = Callable[[Poly], dict[str, Poly]]
"""Maps a distance from a first term to the values of the variables of k."""
MAX_SHUFFLED_STRIDE = 4
"""Up to this stride, shuffling lanes out of contiguous vectors is faster than transposing a square."""


@dataclass(frozen=True, slots=True)
class Window:
    """A block of an axis group: `span` consecutive columns from `start` in each of `lines` lines, packed end to end."""

    axes: AxisGroup
    first_line: Poly
    lines: Poly
    start: Poly
    span: Poly
    lanes: int
    """At most the span."""

    @staticmethod
    def of(emitter: Emitter, axes: AxisGroup, line: Poly, lines: Poly, start: Poly, span: Poly, lanes: int) -> Window:
        """Return the window clipped to the edges of `axes`. If less than a vector remains, it overlaps its
        neighbour.
        """
        sizes = emitter.sizes
        lanes = min(lanes, floor_power_of_two(min(sizes(axes.width), sizes(span))))
        line, lines = (line, lines.min(axes.height - line)) if axes.outer else (ZERO, ONE)
        if sizes(span) >= sizes(axes.width):
            return Window(axes, line, lines, ZERO, axes.width, lanes)
        if sizes(axes.width) % lanes:
            start = start.min(axes.width - lanes)
        return Window(axes, line, lines, start, span.min(axes.width - start), lanes)

    @property
    def count(self) -> Poly:
        return self.lines * self.span

    def iter_vectors(self, emitter: Emitter, *, unrolled: bool = False) -> Iterator[tuple[Poly, Poly, Poly]]:
        """Yield once inside the loops over the vectors, with the packed offset, line and column of the first lane."""
        span, lanes = emitter.sizes.try_evaluate(self.span), self.lanes
        with emitter.emit_loop("line", 0, self.lines, unroll=1) as line:
            line = line if self.axes.outer else ZERO
            is_unrolled = unrolled and span is not None and span <= 4 * lanes
            count = ceildiv(span, lanes) if is_unrolled and span else self.span.ceildiv(lanes)
            with emitter.emit_loop("vector", 0, count, unroll=0 if is_unrolled else 1) as vector:
                offset = get_vector_start(emitter, vector, self.span, lanes)
                yield line * self.span + offset, self.first_line + line, self.start + offset


@dataclass(frozen=True, slots=True)
class TermRange:
    """The range of k that is packed at once."""

    first: Poly
    count: Poly
    steps: Poly
    """The count in words."""
    last_count: int
    """The term count of the last part of k. The other parts fill whole words."""


class Packer:
    """Packs one operand into `buffer`."""

    def __init__(self, matmul: MatmulTemplate, arithmetic: Arithmetic, operand: Operand, buffer: Buffer) -> None:
        self.matmul, self.emitter, self.arithmetic = matmul, matmul.emitter, arithmetic
        self.operand, self.value, self.buffer = operand, arithmetic.narrow_operand(operand.value), buffer
        self.may_flush: Value | None = None
        """Whether the dot-product instruction could flush a subnormal, given the block that was packed last."""

    def clear(self, terms: TermRange, pitch: Poly, start: Poly, stop: Poly, lanes: int) -> None:
        """Zero the columns from `start` to `stop`. Tiles read past the edge, where a stale subnormal can be 100 times
        slower.
        """
        emitter = self.emitter
        with (
            emitter.emit_loop("step", 0, terms.steps) as step,
            emitter.emit_loop("vector", start // lanes, stop.ceildiv(lanes)) as offset,
        ):
            emitter.store_vector(
                self.buffer,
                step * pitch + offset * lanes + get_lane_index(lanes),
                constant(0, self.buffer.dtype),
                lanes,
            )

    def pack_k_major(self, window: Window, terms: TermRange, pitch: Poly, lanes: int) -> None:
        """Pack with one row of `pitch` words for each step along k."""
        emitter, lanes, terms_per_word = self.emitter, min(lanes, window.lanes), self.arithmetic.terms_per_word
        is_strided = get_operand_stride(self.value, window.axes.names[-1], self.matmul.lowering) not in range(
            MAX_SHUFFLED_STRIDE + 1
        )
        length = min(terms.last_count, emitter.sizes(self.matmul.k.width))
        uses_transpose = self.operand.is_k_contiguous and is_strided and length >= lanes * terms_per_word
        with self._open_writer() as store_words:
            if uses_transpose:
                for slot, line, column in replace(window, lanes=lanes).iter_vectors(emitter):
                    for step, term in self._iter_word_vectors(terms, lanes):
                        square = [
                            self._load_along_k(window.axes.bind_position(line, column + offset), term, lanes)
                            for offset in range(lanes)
                        ]
                        for offset, words in enumerate(transpose_vectors(emitter, square)):
                            store_words((step + offset) * pitch + slot, words)
            if not uses_transpose or terms.last_count % terms_per_word:
                with emitter.emit_loop(
                    "step", terms.count // terms_per_word if uses_transpose else 0, terms.steps
                ) as step:
                    for slot, line, column in window.iter_vectors(emitter, unrolled=not uses_transpose):
                        values = window.axes.bind_position(line, column + get_lane_index(window.lanes))
                        store_words(step * pitch + slot, self._load_across_k(values, terms, step, window.lanes))

    def pack_row_major(self, top: Poly, rows: int, terms: TermRange, pitch: int, lanes: int) -> None:
        """Pack with one row of `pitch` words for each row of the operand. Rows past its edge repeat the last one."""
        emitter, axes, terms_per_word = self.emitter, self.operand.axes, self.arithmetic.terms_per_word
        lanes = min(lanes, floor_power_of_two(terms.last_count // terms_per_word))
        with self._open_writer() as store_words, emitter.emit_loop("row", 0, rows, unroll=1) as row:
            values, next_slab_values = (
                axes.bind_index((top + row + distance).min(axes.count - 1)) for distance in (0, rows)
            )
            for step, term in self._iter_word_vectors(terms, lanes):
                self.matmul.prefetch_operand(self.value, next_slab_values | term(ZERO))
                store_words(row * pitch + step, self._load_along_k(values, term, lanes))
            if terms.last_count % terms_per_word:
                step = (terms.count - 1) // terms_per_word
                store_words(row * pitch + step, self._load_across_k(values, terms, step, 1))

    def _iter_word_vectors(self, terms: TermRange, lanes: int) -> Iterator[tuple[Poly, _TermIndexer]]:
        """Yield once inside the loop over vectors of whole words, with the first step and the indexer of its terms."""
        emitter, k, terms_per_word = self.emitter, self.matmul.k, self.arithmetic.terms_per_word
        sizes, words = emitter.sizes, terms.count // terms_per_word
        segment = math.gcd(
            sizes(k.width), sizes.get_known_divisor(terms.first), sizes.get_known_divisor(terms.count), MAX_DEPTH
        )
        if k.outer and segment >= lanes * terms_per_word:  # a segment lies in one line, so one division finds it
            with (
                emitter.emit_loop("stretch", 0, terms.count // segment, unroll=1) as segment_index,
                emitter.emit_loop("vector", 0, segment // (lanes * terms_per_word), unroll=1) as vector,
            ):
                line, start = unflatten_index(terms.first + segment_index * segment, (k.height, k.width))
                start += vector * lanes * terms_per_word
                yield (
                    segment_index * (segment // terms_per_word) + vector * lanes,
                    lambda distance: k.bind_position(line, start + distance),
                )
            return
        with emitter.emit_loop("vector", 0, words.ceildiv(lanes), unroll=1) as vector:
            is_exact = sizes.get_known_divisor(terms.count) % (lanes * terms_per_word) == 0
            step = vector * lanes if is_exact else (vector * lanes).min(words - lanes)
            yield step, lambda distance: k.bind_index(terms.first + step * terms_per_word + distance)

    def _load_along_k(self, values: Mapping[str, Poly], term: _TermIndexer, lanes: int) -> Value:
        value_maps = [
            {**values, **term(get_lane_index(lanes) + offset * lanes)}
            for offset in range(self.arithmetic.terms_per_word)
        ]
        return self.arithmetic.concatenate_terms(self._emit_values(value_maps, lanes))

    def _load_across_k(self, values: Mapping[str, Poly], terms: TermRange, step: Poly, lanes: int) -> Value:
        terms_per_word, k = self.arithmetic.terms_per_word, self.matmul.k
        term_indices, is_ragged = (
            [step * terms_per_word + offset for offset in range(terms_per_word)],
            terms.last_count % terms_per_word != 0,
        )
        value_maps = [
            {**values, **k.bind_index(terms.first + (offset.min(terms.count - 1) if is_ragged else offset))}
            for offset in term_indices
        ]
        first, *others = self._emit_values(value_maps, lanes)
        if is_ragged:
            others = [
                where(self.emitter.emit_less_than(offset, terms.count), value, 0)
                for offset, value in zip(term_indices[1:], others, strict=True)
            ]
        return self.arithmetic.interleave_terms([first, *others])

    def _emit_values(self, value_maps: Sequence[Mapping[str, Poly]], lanes: int) -> list[Value]:
        return [self.matmul.emit_operand(self.value, values, lanes) for values in value_maps]

    @contextmanager
    def _open_writer(self) -> Iterator[Callable[[Poly, Value], None]]:
        """Yield a function that stores packed words, adding the bias and tracking the smallest magnitude where
        needed.
        """
        emitter, pairs = self.emitter, self.arithmetic if isinstance(self.arithmetic, BfloatPairs) else None
        bias = self.arithmetic.bias if self.operand is self.matmul.contraction.a else 0
        minimum = pairs and emitter.declare_variable("least", pairs.INITIAL_MINIMUM)

        def store_words(offset: Poly, words: Value) -> None:
            words = emitter.let("words", words ^ bias if bias else words)
            emitter.store_vector(self.buffer, offset + get_lane_index(words.lanes), words, words.lanes)
            if pairs and minimum:
                emitter.assign(minimum, pairs.update_minimum(minimum, words))

        yield store_words
        if pairs and minimum:
            self.may_flush = emitter.let("flushes", emitter.emit_any_lane(pairs.has_small_magnitude(minimum)))
