"""The TensorFlow ops that can be compiled, by name.

Each is a function of a `Builder`, the op's attributes and its inputs, which returns its outputs.
"""

from keras_rl_parallel.learner.native.ops import arrays, elementwise, matrices, random, reductions

OPS = arrays.OPS | elementwise.OPS | matrices.OPS | random.OPS | reductions.OPS
