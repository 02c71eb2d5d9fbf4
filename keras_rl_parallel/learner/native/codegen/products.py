"""The code of all matrix products, whatever their shapes. It hands on those with many zeros.

A panel of `b`'s columns is copied to scratch memory, where it fits the fastest cache. Each tile of
rows is then multiplied with it in registers. `a` and `out` are reached through tables of offsets,
so the same code serves transposes and the windows of a convolution.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

from llvmlite import ir

from keras_rl_parallel.learner.native.codegen import sparse_products
from keras_rl_parallel.learner.native.codegen.emitter import FLOAT, INT, Emitter, Value
from keras_rl_parallel.learner.native.codegen.packing import Matrix, pack
from keras_rl_parallel.learner.native.codegen.target import Target
from keras_rl_parallel.learner.native.kernels import Product
from keras_rl_parallel.learner.native.tensors import Tensor

_PANEL_FLOATS = 8192
SCRATCH_FLOATS = max(_PANEL_FLOATS, sparse_products.SCRATCH_FLOATS)
_MOST_DEPTH = 256
_TALL_TILE, _SHORT_TILE = 6, 4  # Rows. With eight, LLVM spills registers on AVX-512.
_UNROLLED = 4


class _Sizes(NamedTuple):
    rows: Any
    depth: Any
    columns: Any
    b_row_stride: Any
    b_column_stride: Any
    adds: Any
    may_be_sparse: Any
    rows_per_index: Any  # Of the split. With 0, its indices are panels of columns instead.


def product_arguments(product: Product) -> tuple[list[Tensor], list[int]]:
    """The tensors and then the integers that the code takes."""
    a, b, out = product.a, product.b, product.out
    rows, rest = range(out.rank - 1), range(out.rank - 1, a.rank)
    tables = [a.with_axes(rows), a.with_axes(rest), out.with_axes(rows)]
    per_index = 0 if product.splits_columns else product.rows // product.split.length
    flags = product.adds, product.may_be_sparse
    sizes = _Sizes._make([product.rows, *b.shape, *b.strides, *flags, per_index])
    return [a, b, out, *(Tensor.constant(table.offsets()) for table in tables)], [*sizes]


@dataclasses.dataclass(frozen=True)
class ProductPlan:
    """Emits the function for all products whose panels have `width` columns."""

    width: int

    def __call__(self, module: Any, name: str, target: Target) -> None:
        code = _ProductCode(Emitter(module, name), self.width, target.lanes)
        if self.width == target.panels[-1]:  # No product with a narrower panel may be sparse.
            code.emit_sparse(target.most_sparse_density)
        code.emit_dense()


class _ProductCode:
    def __init__(self, emitter: Emitter, width: int, lanes: int) -> None:
        self._emitter, self._width, self._lanes = emitter, width, lanes
        tensors = [emitter.tensor_argument(*each) for each in enumerate([FLOAT] * 3 + [INT] * 3)]
        self._a, b, self._out, self._a_rows, self._a_columns, self._out_rows = tensors
        arguments, start, stop, _, scratch = emitter.parameters
        places = range(2 * len(tensors), 2 * len(tensors) + len(_Sizes._fields))
        self._sizes = sizes = _Sizes(*(emitter.entry(arguments, place) for place in places))
        self._b = Matrix(b, sizes.b_row_stride, sizes.b_column_stride)
        self._packed = emitter.pointer(scratch, FLOAT)
        builder = emitter.ir
        by_rows = builder.icmp_signed(">", sizes.rows_per_index, INT(0))
        panels = self._steps_to_cover(sizes.columns, width)
        self._first_row = builder.mul(start, sizes.rows_per_index)
        self._end_row = builder.select(by_rows, builder.mul(stop, sizes.rows_per_index), sizes.rows)
        self._panels = builder.select(by_rows, INT(0), start), builder.select(by_rows, panels, stop)

    def emit_sparse(self, most_density: float) -> None:
        """Code that runs the whole part and returns, if `a` has enough zeros."""
        emitter, builder = self._emitter, self._emitter.ir
        with builder.if_then(builder.icmp_signed("!=", self._sizes.may_be_sparse, INT(0))):
            part = self._part()
            with builder.if_then(sparse_products.is_sparse(emitter, part, most_density)):
                sparse_products.SparseProductCode(emitter, part, self._packed, self._lanes).emit()
                builder.ret_void()

    def emit_dense(self) -> None:
        emitter = self._emitter

        def block(first: Value, depth: Value) -> None:
            emitter.loop(*self._panels, functools.partial(self._panel, first, depth))

        most = min(_PANEL_FLOATS // self._width, _MOST_DEPTH)
        emitter.blocks(self._sizes.depth, most, block)
        emitter.ir.ret_void()

    def _part(self) -> sparse_products.Part:
        """This thread's part, where `a` and `out` are plain matrices."""
        emitter, builder, sizes = self._emitter, self._emitter.ir, self._sizes

        def stride(table: Value) -> Value:
            return builder.load(emitter.moved(table, 1))

        top = self._first_row
        left, right = (builder.mul(panel, INT(self._width)) for panel in self._panels)
        a = Matrix(self._a, stride(self._a_rows), stride(self._a_columns))
        out = Matrix(self._out, stride(self._out_rows), INT(1))
        return sparse_products.Part(
            a.starting_at(emitter, top, 0),
            self._b.starting_at(emitter, 0, left),
            out.starting_at(emitter, top, left),
            rows=builder.sub(self._end_row, top),
            depth=sizes.depth,
            columns=builder.sub(right, left),
        )

    def _steps_to_cover(self, length: Value, step: int) -> Value:
        return self._emitter.ir.udiv(self._emitter.ir.add(length, INT(step - 1)), INT(step))

    def _panel(self, first: Value, depth: Value, number: Value) -> None:
        """Multiply all rows with one panel, over `depth` of b's rows from `first`."""
        emitter, builder, tall = self._emitter, self._emitter.ir, _TALL_TILE
        column = builder.mul(number, INT(self._width))
        shape = depth, emitter.least(builder.sub(self._sizes.columns, column), self._width)
        b = self._b.starting_at(emitter, first, column)
        pack(emitter, b, shape, self._packed, self._width, self._lanes)

        def has_more_than(count: int, row: Value) -> Value:
            return builder.icmp_signed(">", builder.sub(self._end_row, row), INT(count))

        def suits_tall(row: Value) -> Value:
            """Seven or eight last rows waste less as two short tiles."""
            fits = builder.and_(
                has_more_than(_SHORT_TILE, row), builder.not_(has_more_than(tall, row))
            )
            return builder.or_(has_more_than(2 * _SHORT_TILE, row), fits)

        tile = functools.partial(self._tile, first, depth, column)
        (row,) = emitter.repeat(suits_tall, functools.partial(tile, tall), self._first_row)
        emitter.repeat(
            functools.partial(has_more_than, 0), functools.partial(tile, _SHORT_TILE), row
        )

    def _next_panel(self, first: Value, depth: Value, column: Value, top: Value) -> list[Value]:
        """Where a tile starts to prefetch the next panel, and its stride for each of b's rows.

        Weights are seldom in the cache, so the first tiles each fetch a share while they multiply.
        """
        emitter, builder, sizes, panel = self._emitter, self._emitter.ir, self._sizes, self._width
        share = builder.udiv(builder.sub(top, self._first_row), INT(_TALL_TILE))
        corner = self._b.at(emitter, first, builder.add(column, INT(panel)))
        is_transposed = builder.icmp_signed("==", sizes.b_row_stride, INT(1))
        by_columns = builder.mul(sizes.b_column_stride, INT(panel // _UNROLLED))
        between = builder.select(is_transposed, by_columns, sizes.b_row_stride)
        pace = builder.select(is_transposed, INT(panel // _UNROLLED), sizes.b_row_stride)
        is_due = builder.icmp_signed("<", share, INT(_UNROLLED))
        start = builder.select(is_due, emitter.moved(corner, share, between), self._packed)
        return [start, builder.select(is_due, pace, INT(0))]

    def _tile(
        self, first: Value, depth: Value, column: Value, height: int, top: Value
    ) -> list[Value]:
        """Multiply `height` rows from `top`. Those past the end repeat the last one."""
        emitter, builder, panel = self._emitter, self._emitter.ir, self._width
        last = builder.sub(self._end_row, INT(1))
        rows = [emitter.least(builder.add(top, INT(i)), last) for i in range(height)]

        def starts(matrix: Value, table: Value) -> list[Value]:
            return [emitter.moved(matrix, builder.load(emitter.moved(table, row))) for row in rows]

        def outputs() -> list[Value]:
            return starts(emitter.moved(self._out, column), self._out_rows)

        # A loop of at most one turn, as a way to load the earlier sums only if there are any.
        zeros = [ir.VectorType(FLOAT, panel)(None)] * height
        turns = emitter.least(builder.or_(first, self._sizes.adds), 1)
        _, *sums = emitter.loop(
            0, turns, lambda *_: [emitter.load(x, panel) for x in outputs()], *zeros
        )
        a_rows, a_columns = starts(self._a, self._a_rows), emitter.moved(self._a_columns, first)

        ahead, pace = self._next_panel(first, depth, column, top)

        def multiply(count: int, start: Value, *totals: Value) -> list[Value]:
            sums = list(totals)
            emitter.prefetch(emitter.moved(ahead, start, pace), panel)
            for i in range(count):
                offset = builder.load(emitter.moved(emitter.moved(a_columns, start), i))
                b = emitter.load(
                    emitter.moved(emitter.moved(self._packed, start, panel), i * panel), panel
                )
                for place, row in enumerate(a_rows):
                    a = emitter.load(emitter.moved(row, offset), panel, stride=0)
                    sums[place] = emitter.float_intrinsic("fmuladd", a, b, sums[place])
            return sums

        done = INT(0)
        for count in (_UNROLLED, 1):
            done, *sums = emitter.loop(
                done, depth, functools.partial(multiply, count), *sums, step=count
            )
        for total, output in zip(sums, outputs(), strict=True):
            emitter.store(sparse_products.without_negative_zero(emitter, total), output)
        return [builder.add(top, INT(height))]
