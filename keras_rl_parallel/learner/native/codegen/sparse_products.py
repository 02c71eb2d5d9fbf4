"""The code of a matrix product that skips the zeros of `a`.

After a ReLU, about half of the activations and of their gradients are zero. For each row of a
block of `a`, a bit mask marks the other numbers, and only their rows of a block of `b` are added.
The sums have the same order as in a dense product, and so the same bits.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from llvmlite import ir

from keras_rl_parallel.learner.native.codegen.emitter import FLOAT, INT, Emitter, Value
from keras_rl_parallel.learner.native.codegen.packing import Matrix, pack
from keras_rl_parallel.learner.native.kernels import SPARSE_SIDE as SIDE

_MOST_ROWS = 128  # Of a block of `a`.
SCRATCH_FLOATS = SIDE * SIDE + _MOST_ROWS * (SIDE + 2)
_SAMPLES = 64


class Part(NamedTuple):
    """One thread's part of a product. Each matrix starts where the part does."""

    a: Matrix
    b: Matrix
    out: Matrix
    rows: Value
    depth: Value
    columns: Value  # A multiple of `SIDE`.


def is_sparse(emitter: Emitter, part: Part, most_density: float) -> Value:
    """Whether at most that share of a sample of `a` is other than zero."""
    builder = emitter.ir

    def count(sample: Value, total: Value) -> list[Value]:
        shuffled = builder.urem(builder.mul(sample, INT(27)), INT(_SAMPLES))
        row, column = (
            builder.udiv(builder.mul(share, length), INT(_SAMPLES))
            for share, length in ((sample, part.rows), (shuffled, part.depth))
        )
        number = builder.load(part.a.at(emitter, row, column))
        return [builder.add(total, builder.zext(_is_not_zero(emitter, number), INT))]

    _, total = emitter.loop(0, _SAMPLES, count, INT(0))
    return builder.icmp_signed("<=", total, INT(int(most_density * _SAMPLES)))


def without_negative_zero(emitter: Emitter, sums: Value) -> Value:
    """Sums with 0 for -0, which is all that a skipped finite term could change."""
    return emitter.ir.fadd(sums, sums.type(None))


class SparseProductCode:
    """Emits the code for a part. Its scratch memory holds a block of `b`, one of `a`, and masks."""

    def __init__(self, emitter: Emitter, part: Part, scratch: Value, lanes: int) -> None:
        self._emitter, self._part, self._lanes = emitter, part, lanes
        self._b_block = scratch
        self._a_block = emitter.moved(scratch, SIDE * SIDE)
        masks = emitter.moved(self._a_block, _MOST_ROWS * SIDE)
        self._masks = emitter.ir.bitcast(masks, INT.as_pointer())

    def emit(self) -> None:
        emitter, part = self._emitter, self._part

        def band(top: Value, rows: Value) -> None:
            emitter.blocks(part.depth, SIDE, functools.partial(self._block, top, rows))

        emitter.blocks(part.rows, _MOST_ROWS, band)

    def _block(self, top: Value, rows: Value, first: Value, depth: Value) -> None:
        """Multiply the block of `a` at row `top` and column `first` with all of b's columns."""
        emitter, builder, part = self._emitter, self._emitter.ir, self._part
        a = part.a.starting_at(emitter, top, first)
        pack(emitter, a, (rows, depth), self._a_block, SIDE, self._lanes)
        in_use = builder.lshr(INT(-1), builder.sub(INT(SIDE), depth))

        def mark(row: Value) -> None:
            numbers = emitter.load(emitter.moved(self._a_block, row, SIDE), SIDE)
            mask = builder.bitcast(_is_not_zero(emitter, numbers), INT)
            builder.store(builder.and_(mask, in_use), emitter.moved(self._masks, row))

        def panel(column: Value) -> None:
            b = part.b.starting_at(emitter, first, column)
            pack(emitter, b, (depth, INT(SIDE)), self._b_block, SIDE, self._lanes)
            out = part.out.starting_at(emitter, top, column)
            following = builder.add(column, INT(SIDE))
            is_last = builder.icmp_signed("==", following, part.columns)
            corner = builder.select(
                is_last, part.b.at(emitter, builder.add(first, depth), 0), b.at(emitter, 0, SIDE)
            )
            ahead = b._replace(corner=corner)
            emitter.loop(0, rows, functools.partial(self._row, out, ahead, first))

        emitter.loop(0, rows, mark)
        emitter.loop(0, part.columns, panel, step=SIDE)

    def _row(self, out: Matrix, ahead: Matrix, first: Value, row: Value) -> None:
        """Multiply one row of a's block with b's. `ahead` is b's next block."""
        emitter, builder = self._emitter, self._emitter.ir
        output, numbers = out.at(emitter, row, 0), emitter.moved(self._a_block, row, SIDE)
        self._prefetch(ahead, row)

        def add_next(mask: Value, total: Value) -> list[Value]:
            place = emitter.intrinsic("llvm.cttz.i64", INT, mask, ir.IntType(1)(1))
            a = emitter.load(emitter.moved(numbers, place), SIDE, stride=0)
            b = emitter.load(emitter.moved(self._b_block, place, SIDE), SIDE)
            rest = builder.and_(mask, builder.sub(mask, INT(1)))
            return [rest, emitter.float_intrinsic("fmuladd", a, b, total)]

        # A loop of at most one turn, as a way to load the earlier sums only if there are any.
        zeros, turns = ir.VectorType(FLOAT, SIDE)(None), emitter.least(first, 1)
        _, total = emitter.loop(0, turns, lambda *_: [emitter.load(output, SIDE)], zeros)
        mask = builder.load(emitter.moved(self._masks, row))
        _, total = emitter.repeat(
            lambda mask, _: builder.icmp_signed("!=", mask, INT(0)), add_next, mask, total
        )
        emitter.store(without_negative_zero(emitter, total), output)

    def _prefetch(self, block: Matrix, row: Value) -> None:
        """The first rows of `a` each fetch two rows of a block, or columns if it is transposed."""
        emitter, builder, half = self._emitter, self._emitter.ir, SIDE // 2
        stride = builder.sub(builder.add(block.row_stride, block.column_stride), INT(1))
        with builder.if_then(builder.icmp_signed("<", row, INT(half))):
            for line in (row, builder.add(row, INT(half))):
                emitter.prefetch(emitter.moved(block.corner, line, stride), SIDE)


def _is_not_zero(emitter: Emitter, numbers: Value) -> Value:
    """True of NaN too."""
    return emitter.ir.fcmp_unordered("!=", numbers, numbers.type(None))
