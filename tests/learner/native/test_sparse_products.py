"""Products that skip the zeros of their left factor, against those that do not."""

import numpy as np
import pytest
import tensorflow as tf

from keras_rl_parallel.learner.native.codegen.target import Target, host
from keras_rl_parallel.learner.native.program import Program

WIDTHS = [(4, (8,)), (4, (16,)), (8, (16,)), (16, (16, 32, 64))]
# Rows, depth and columns: whole blocks, ragged ones, several bands of rows, and a split by columns.
SHAPES = [(64, 64, 64), (37, 101, 128), (301, 33, 64), (33, 270, 576)]


def factors(shape, density):
    (rows, depth, columns), rng = shape, np.random.default_rng(shape)
    a = rng.normal(size=(rows, depth)) * (rng.random((rows, depth)) < density)
    return np.float32(a), np.float32(rng.normal(size=(depth, columns)))


def product(a, b, widths, flips=(False, False), threads=1):
    stored = [x.T.copy() if flip else x for x, flip in zip((a, b), flips, strict=True)]
    function = tf.function(lambda a, b: tf.matmul(a, b, *flips), autograph=False)
    program = Program(function.get_concrete_function(*stored), Target(*host()[:3], *widths))
    return program.run(1, [x[None] for x in stored], threads)[0][0]


@pytest.mark.parametrize("widths", WIDTHS, ids=str)
@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False)], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_skipping_zeros_changes_no_bit(shape, flips, widths):
    a, b = factors(shape, 0.1)
    a[3], a[-1] = 0, 1
    dense = product(a, b[:, :-1], widths, flips)  # Such a number of columns is never sparse.
    np.testing.assert_allclose(dense, a @ b[:, :-1], atol=1e-4)
    for threads in (1, 3):
        found = product(a, b, widths, flips, threads)
        assert found[:, :-1].tobytes() == dense.tobytes()
        np.testing.assert_allclose(found[:, -1], a @ b[:, -1], atol=1e-4)


@pytest.mark.parametrize("widths", WIDTHS, ids=str)
@pytest.mark.parametrize(("density", "is_skipped"), [(0.1, True), (0.95, False)])
def test_zeros_are_skipped_only_where_there_are_many(density, is_skipped, widths):
    a, b = factors(SHAPES[1], density)
    a[:, 70], b[70] = 0, np.inf
    assert np.isfinite(product(a, b, widths)).all() == is_skipped


def test_a_nan_among_the_zeros_is_not_skipped():
    a, b = factors(SHAPES[1], 0.1)
    a[5, 100] = np.nan
    found = product(a, b, host()[3:])
    assert np.isnan(found[5]).all()
    assert np.isfinite(np.delete(found, 5, axis=0)).all()


def test_a_sum_that_underflows_is_the_same_zero_either_way():
    a, b = np.zeros((32, 64), np.float32), np.full((64, 64), -1e-30, np.float32)
    a[:, 0], b[1:] = 1e-30, 1
    assert not np.signbit(product(a, b, host()[3:])).any()
    assert not np.signbit(product(a[:, ::-1].copy(), b[::-1, :-1].copy(), host()[3:])).any()
