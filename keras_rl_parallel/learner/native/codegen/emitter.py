"""What all emitted functions share: their signature, counted loops, and access to vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

Value = Any  # Of llvmlite, which has no type annotations.
INT = ir.IntType(64)
LANE = ir.IntType(32)
FLOAT = ir.FloatType()
# A kernel takes its arguments' address, the start and the stop of its part, the number of the
# call within the run, and the address of the thread's scratch memory.
KERNEL = ir.FunctionType(ir.VoidType(), [INT] * 5)
_FLOATS_IN_A_CACHE_LINE = 16


class Emitter:
    """Writes one function. `ir` is llvmlite's builder, and all integers have 64 bits."""

    def __init__(self, module: Any, name: str, signature: Any = KERNEL) -> None:
        function = ir.Function(module, signature, name)
        function.attributes.add("nounwind")
        self.parameters = function.args
        self.ir = ir.IRBuilder(function.append_basic_block())

    def pointer(self, address: Value, element: Any) -> Value:
        return self.ir.inttoptr(address, element.as_pointer())

    def moved(self, pointer: Value, count: Value | int, stride: Value | int = 1) -> Value:
        return self.ir.gep(pointer, [self.ir.mul(integer(count), integer(stride))])

    def entry(self, address: Value, index: Value | int) -> Value:
        """One of the integers at an address."""
        return self.ir.load(self.moved(self.pointer(address, INT), index))

    def tensor_argument(self, number: int, element: Any) -> Value:
        """A pointer to one of a kernel's tensors.

        A tensor is two arguments: the address of its buffer's record, and its offset in bytes. The
        record has the buffer's address, and how far that moves with each call.
        """
        arguments, _, _, call, _ = self.parameters
        record, offset = self.entry(arguments, 2 * number), self.entry(arguments, 2 * number + 1)
        start = self.ir.add(self.entry(record, 0), self.ir.mul(self.entry(record, 1), call))
        return self.pointer(self.ir.add(start, offset), element)

    def loop(
        self,
        start: Value | int,
        stop: Value | int,
        body: Callable[..., Sequence[Value] | None],
        *carried: Value,
        step: int = 1,
    ) -> list[Value]:
        """Call `body(index, *carried)` for as long as a whole step fits before `stop`.

        The body returns the next `carried`. The result is the index reached, and the last of those.
        """
        last = self.ir.sub(integer(stop), INT(step))

        def advance(index: Value, *values: Value) -> list[Value]:
            results = body(index, *values) or []
            return [self.ir.add(index, INT(step)), *results]

        def fits(index: Value, *_: Value) -> Value:
            return self.ir.icmp_signed("<=", index, last)

        return self.repeat(fits, advance, integer(start), *carried)

    def blocks(self, length: Value, most: int, body: Callable[[Value, Value], None]) -> None:
        """Call `body(start, size)` for each block of at most `most` indices in a range."""

        def block(start: Value) -> None:
            body(start, self.least(self.ir.sub(length, start), most))

        self.loop(0, self.ir.add(length, INT(most - 1)), block, step=most)

    def repeat(
        self, goes_on: Callable[..., Value], body: Callable[..., Sequence[Value]], *carried: Value
    ) -> list[Value]:
        """`while goes_on(*carried): carried = body(*carried)`. Returns the last of them."""
        builder = self.ir
        inside, after = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(goes_on(*carried), inside, after)
        before = builder.block

        def merged(block: Any) -> list[Value]:
            builder.position_at_end(block)
            nodes = [builder.phi(value.type) for value in carried]
            for node, value in zip(nodes, carried, strict=True):
                node.add_incoming(value, before)
            return nodes

        results, current = merged(after), merged(inside)
        following = body(*current)
        builder.cbranch(goes_on(*following), inside, after)
        for node, value in zip([*current, *results], [*following] * 2, strict=True):
            node.add_incoming(value, builder.block)
        builder.position_at_end(after)
        return results

    def least(self, x: Value | int, y: Value | int) -> Value:
        x, y = integer(x), integer(y)
        return self.ir.select(self.ir.icmp_signed("<", x, y), x, y)

    def load(self, pointer: Value, width: int, stride: int = 1) -> Value:
        """A vector of `width` elements that lie `stride` apart."""
        kind = ir.VectorType(pointer.type.pointee, width)
        if stride == 1:
            return self.ir.load(self.ir.bitcast(pointer, kind.as_pointer()), align=1)
        vector = kind(ir.Undefined)
        for lane in range(width if stride else 1):
            element = self.ir.load(self.moved(pointer, lane * stride))
            vector = self.ir.insert_element(vector, element, LANE(lane))
        return vector if stride else self.shuffle(vector, vector, [0] * width)

    def store(self, vector: Value, pointer: Value, stride: int = 1) -> None:
        if stride == 1:
            self.ir.store(vector, self.ir.bitcast(pointer, vector.type.as_pointer()), align=1)
            return
        for lane in range(vector.type.count):
            element = self.ir.extract_element(vector, LANE(lane))
            self.ir.store(element, self.moved(pointer, lane * stride))

    def prefetch(self, pointer: Value, floats: int) -> None:
        """Start to load the cache lines of so many floats. Any address is safe."""
        for offset in range(0, floats, _FLOATS_IN_A_CACHE_LINE):
            line = self.ir.bitcast(self.moved(pointer, offset), ir.IntType(8).as_pointer())
            self.intrinsic("llvm.prefetch.p0", ir.VoidType(), line, LANE(0), LANE(2), LANE(1))

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        """Those lanes of two vectors joined."""
        return self.ir.shuffle_vector(first, second, ir.VectorType(LANE, len(lanes))(list(lanes)))

    def intrinsic(self, name: str, result: Any, *arguments: Value) -> Value:
        module, signature = self.ir.module, ir.FunctionType(result, [x.type for x in arguments])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return self.ir.call(function, arguments)

    def float_intrinsic(self, name: str, *vectors: Value) -> Value:
        kind = vectors[0].type
        return self.intrinsic(f"llvm.{name}.v{kind.count}f32", kind, *vectors)


def integer(value: Value | int) -> Value:
    return INT(value) if isinstance(value, int) else value
