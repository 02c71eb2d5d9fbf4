"""One row: how fast all cores multiply large matrices."""

import tensorflow as tf

from benchmarks.common import rows

SIDE = 1024

matrix = tf.random.normal((SIDE, SIDE))
products = rows.calls_per_second(lambda: tf.matmul(matrix, matrix).numpy(), 3)
rows.report({"flops": round(products * 2 * SIDE**3)})
