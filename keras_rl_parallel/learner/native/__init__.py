"""Compiles a traced TensorFlow function to machine code that several threads run together.

`lowering` turns the graph's `ops` into `kernels` over strided `tensors`. `schedule` groups those
into phases and fuses loops, `memory` places their buffers, and `codegen` emits them with LLVM. A
`Program` holds the result and runs it. Nothing here knows about reinforcement learning.
"""
