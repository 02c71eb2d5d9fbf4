"""Stateless random numbers, as dropout and noise layers draw them. They equal TensorFlow's.

The generator is Philox 4x32-10 (Salmon et al., 2011). Its 32-bit words are held in 64 bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from keras_rl_parallel.learner.native.builder import Builder, positions
from keras_rl_parallel.learner.native.elementary import log
from keras_rl_parallel.learner.native.expressions import Expr, constant, maximum
from keras_rl_parallel.learner.native.ops.table import Attributes, OpTable
from keras_rl_parallel.learner.native.tensors import Tensor, UnsupportedError

OPS = OpTable()
_WORD = 0xFFFFFFFF
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_SEEDING_KEY = 0x02461E29_3EC8F720
_PHILOX_OR_AUTOMATIC = (1, 3)


def _philox(key: Expr, low: Expr, high: Expr) -> list[Expr]:
    """Four random words for a key of 64 bits and a counter of 128."""
    keys, words = _words(key), [*_words(low), *_words(high)]
    for _ in range(10):
        first, second = (_words(words[2 * i] * _MULTIPLIERS[i]) for i in (0, 1))
        words = [second[1] ^ words[1] ^ keys[0], second[0], first[1] ^ words[3] ^ keys[1], first[0]]
        keys = [(each + step) & _WORD for each, step in zip(keys, _KEY_STEPS, strict=True)]
    return words


def _words(x: Expr) -> list[Expr]:
    return [x & _WORD, x >> 32]


@OPS.add("StatelessRandomGetKeyCounter")
def _key_and_counter(builder: Builder, _: Attributes, seed: Tensor) -> Sequence[Tensor]:
    def scrambled(low: Expr, high: Expr) -> list[Expr]:
        mix = _philox(constant(_SEEDING_KEY, np.uint64), low.cast(np.uint64), high.cast(np.uint64))
        return [mix[0] | mix[1] << 32, mix[0].like(0), mix[2] | mix[3] << 32]

    key, counter = Tensor.new([1], np.uint64), Tensor.new([2], np.uint64)
    targets = [key.at(0, 0), counter.at(0, 0), counter.at(0, 1)]
    builder.assign_all(targets, scrambled, seed.at(0, 0), seed.at(0, 1))
    return key, counter


def _draw(
    transform: Callable[[list[Expr]], list[Expr]],
    builder: Builder,
    attributes: Attributes,
    *inputs: Tensor,
) -> Tensor:
    shape, key, counter, algorithm = inputs
    if algorithm.ints()[0] not in _PHILOX_OR_AUTOMATIC or attributes["dtype"] != "float32":
        raise UnsupportedError("random numbers other than Philox's in float32")

    def four(key: Expr, low: Expr, high: Expr, group: Expr) -> list[Expr]:
        carry = (low + group < low).cast(np.uint64)
        words = _philox(key, low + group, high + carry)
        from_one_to_two = [word.cast(np.uint32) & 0x7FFFFF | 0x3F800000 for word in words]
        return transform([bits.bitcast(np.float32) - 1 for bits in from_one_to_two])

    size = math.prod(shape.ints())
    groups = Tensor.new([-(-size // 4), 4], np.float32)
    numbers = positions(groups.shape[0], 0, 1, np.uint64)
    targets = [groups.at(1, place) for place in range(4)]
    builder.assign_all(targets, four, key.at(0, 0), counter.at(0, 0), counter.at(0, 1), numbers)
    return builder.reshape(builder.reshape(groups, [-1]).sliced(0, slice(size)), shape.ints())


def _box_muller(uniform: list[Expr]) -> list[Expr]:
    normal = []
    for first, second in (uniform[:2], uniform[2:]):
        radius, angle = (log(maximum(first, 1e-7)) * -2).apply("sqrt"), second * math.tau
        normal += [radius * angle.apply("sin"), radius * angle.apply("cos")]
    return normal


OPS["StatelessRandomUniformV2"] = functools.partial(_draw, list)
OPS["StatelessRandomNormalV2"] = functools.partial(_draw, _box_muller)
