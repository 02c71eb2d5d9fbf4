"""Machine code for kernels, and for the driver that runs them, made with llvmlite.

The code is emitted with explicit vectors and in its final form, so LLVM only selects instructions.
"""
