"""Copies a block of a matrix to scratch memory, where its rows lie side by side."""

from __future__ import annotations

from typing import NamedTuple

from keras_rl_parallel.learner.native.codegen.emitter import INT, Emitter, Value


class Matrix(NamedTuple):
    """A pointer to a matrix's first element, and its strides."""

    corner: Value
    row_stride: Value
    column_stride: Value

    def at(self, emitter: Emitter, row: Value | int, column: Value | int) -> Value:
        start = emitter.moved(self.corner, row, self.row_stride)
        return emitter.moved(start, column, self.column_stride)

    def starting_at(self, emitter: Emitter, row: Value, column: Value) -> Matrix:
        return self._replace(corner=self.at(emitter, row, column))


def pack(
    emitter: Emitter,
    source: Matrix,
    shape: tuple[Value, Value],
    packed: Value,
    width: int,
    lanes: int,
) -> None:
    """Copy by rows, by transposed squares, or else element by element, into rows of `width`."""
    builder, side, (rows, columns) = emitter.ir, min(lanes, 8), shape

    def place(row: Value, column: Value | int) -> Value:
        return emitter.moved(emitter.moved(packed, row, width), column)

    def rows_if_contiguous(stride: Value) -> Value:
        is_whole = builder.icmp_signed("==", columns, INT(width))
        is_fast = builder.and_(is_whole, builder.icmp_signed("==", stride, INT(1)))
        return builder.select(is_fast, rows, INT(0))

    def copy_row(row: Value) -> None:
        emitter.store(emitter.load(source.at(emitter, row, 0), width), place(row, 0))

    def copy_squares(row: Value) -> None:
        def copy_square(left: Value) -> None:
            corner = source.starting_at(emitter, row, left)
            square = [emitter.load(corner.at(emitter, 0, i), side) for i in range(side)]
            for i, vector in enumerate(_transposed(emitter, square)):
                emitter.store(vector, emitter.moved(place(row, left), i * width))

        emitter.loop(0, width, copy_square, step=side)

    def copy_elements(row: Value) -> None:
        def copy(column: Value) -> None:
            builder.store(builder.load(source.at(emitter, row, column)), place(row, column))

        emitter.loop(0, columns, copy)

    (done,) = emitter.loop(0, rows_if_contiguous(source.column_stride), copy_row)
    (done,) = emitter.loop(done, rows_if_contiguous(source.row_stride), copy_squares, step=side)
    emitter.loop(done, rows, copy_elements)


def _transposed(emitter: Emitter, square: list[Value]) -> list[Value]:
    """Swap the off-diagonal blocks of size 1, then 2, then 4."""
    side = len(square)
    for size in (2**power for power in range(side.bit_length() - 1)):
        upper = [side + lane - size if lane & size else lane for lane in range(side)]
        lower = [lane + size for lane in upper]
        square = [
            emitter.shuffle(square[i & ~size], square[i | size], lower if i & size else upper)
            for i in range(side)
        ]
    return square
