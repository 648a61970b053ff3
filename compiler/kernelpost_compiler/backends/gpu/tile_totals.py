"""How the blocks of a chained scan pass totals to later blocks, through a tree in global memory.

    for each level, with the tile's index written in base `radix`:
        publish this node's total, if this tile is the last one under the node
        earlier = the total of the node's earlier siblings; one thread waits for each
        carry = combine(earlier, carry); total = combine(earlier, total)

A word holds 32 bits of a total and a bit that marks it as published, so no fence is needed.

Invariant: a tile waits only for tiles that an atomic counter handed out before it, which are therefore running. Which
totals it combines, and in which order, depends only on its index.
"""

import operator
from collections.abc import Callable
from functools import reduce

from kernelpost_compiler.backends.gpu.memory_access import emit_atomic_add
from kernelpost_compiler.integer_math import ceildiv
from kernelpost_compiler.ir.exprs import zero
from kernelpost_compiler.ir.poly import ZERO, Poly
from kernelpost_compiler.ir.values import Address, Value, constant
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.scan import ScanLines
from kernelpost_schemas.dtypes import DType

PUBLISHED_BIT = 1 << 32
COUNTER_WORDS = 16
"""The counter is the low half of the first word, and has a cache line to itself."""


class TileTotals:
    def __init__(self, scan: ScanLines, tree_count: Poly, tiles: Poly, radix: int, columns: int) -> None:
        """Emit the kernel that clears the tile counter and the trees. A node has a total for each of `columns`."""
        self.scan, self.dtype, lowering = scan, scan.stage.dtype, scan.lowering
        self.radix, self.columns, self.words = radix, columns, ceildiv(self.dtype.itemsize, 4)
        self.level_starts = [ZERO]
        """The first node of each level within a tree, and then the number of its nodes."""
        node_count = tiles
        while scan.sizes(node_count) > 1:
            self.level_starts.append(self.level_starts[-1] + node_count)
            node_count = tiles.ceildiv(radix ** (len(self.level_starts) - 1))
        length = tree_count * self.level_starts[-1] * self.words * columns + COUNTER_WORDS
        self.state = lowering.add_stage(f"{scan.stage.name}.state", [length], [scan.axis], zero(DType.UINT64))
        """The tile counter, followed by the trees."""
        lowering.emit_group(Group.of(self.state))

    def emit_next_tile(self) -> Value:
        """Return the next value of the tile counter. One thread of each block calls this."""
        emitter = self.scan.emitter
        buffer, base = emitter.get_buffer(self.state, written=True)
        return emit_atomic_add(emitter, buffer, Poly.of(base), constant(1, DType.UINT32))

    def emit_carry(
        self, tree: Poly, tile: Poly, total: Value, thread: Poly, combine_siblings: Callable[[Value], Value]
    ) -> Value:
        """Publish the `total` of `tile`, and return the total of the tiles before it.

        The first `radix * columns` threads call this. `combine_siblings` reduces a value over those of one column.
        """
        scan, emitter, carry = self.scan, self.scan.emitter, self.scan.identity
        rank, column = thread // self.columns, thread % self.columns
        for level, level_start in enumerate(self.level_starts[:-1]):
            span = self.radix**level
            node, first_node = tile // span, tree * self.level_starts[-1] + level_start
            with emitter.emit_if(emitter.emit_index(rank).eq(0) & emitter.emit_index((tile + 1) % span).eq(0)):
                self._emit_publish(first_node + node, column, total)
            sibling = emitter.declare_variable("sibling", scan.identity)
            with emitter.emit_if(emitter.emit_less_than(rank, node % self.radix)):
                emitter.assign(sibling, self._emit_wait(first_node + node - node % self.radix + rank, column))
            earlier = combine_siblings(sibling)
            carry = emitter.let("carry", scan.combine(earlier, carry))
            total = emitter.let("total", scan.combine(earlier, total))
        return carry

    def _emit_publish(self, node: Poly, column: Poly, total: Value) -> None:
        emitter = self.scan.emitter
        bits = (total.bitcast(self.dtype.unsigned) if self.dtype.is_float else total).cast(DType.UINT64)
        for index in range(self.words):
            word = emitter.let("word", (bits >> 32 * index) & (PUBLISHED_BIT - 1) | PUBLISHED_BIT)
            emitter.add(emitter.intrinsics.make_publish(self._emit_address(node, column, index), word))

    def _emit_wait(self, node: Poly, column: Poly) -> Value:
        emitter, parts = self.scan.emitter, []
        for index in range(self.words):
            word = emitter.declare_variable("word", constant(0, DType.UINT64))
            emitter.add(emitter.intrinsics.make_wait_until_published(self._emit_address(node, column, index), word))
            parts.append((word & (PUBLISHED_BIT - 1)) << 32 * index)
        bits = reduce(operator.or_, parts)
        return bits.cast(self.dtype.unsigned).bitcast(self.dtype) if self.dtype.is_float else bits.cast(self.dtype)

    def _emit_address(self, node: Poly, column: Poly, word_index: int) -> Value:
        emitter = self.scan.emitter
        buffer, base = emitter.get_buffer(self.state, written=True)
        offset = (node * self.words + word_index) * self.columns + column + COUNTER_WORDS
        return Address(buffer.dtype, 1, buffer, emitter.emit_index(offset + base))
