"""One row: how fast all cores multiply large matrices, with NumPy's BLAS."""

import numpy as np

from benchmarks.common import rows

SIDE = 2048

matrix = np.random.default_rng(0).random((SIDE, SIDE), np.float32)
other, product = matrix.copy(), matrix.copy()
products = rows.calls_per_second(lambda: np.matmul(matrix, other, out=product), 2)
rows.report({"GFLOP/s": round(products * 2 * SIDE**3 / 1e9, 1)})
