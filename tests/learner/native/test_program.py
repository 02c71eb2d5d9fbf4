"""Variables, branches and threads, in compiled functions of several steps."""

import signal
import threading

import numpy as np
import pytest
import tensorflow as tf

from keras_rl_parallel.learner.native.kernels import UNSPLIT, Loop, Split
from keras_rl_parallel.learner.native.program import Program
from keras_rl_parallel.learner.native.shares import Shares
from keras_rl_parallel.learner.native.variables import ArrayCopies


def traced(function, *inputs):
    return tf.function(function, autograph=False).get_concrete_function(*inputs)


def assert_as_tensorflow(function, variables, rows, threads=3):
    concrete, first = traced(function, rows[0]), [variable.numpy() for variable in variables]
    expected = np.array([concrete(tf.constant(row)) for row in rows])
    last = [variable.numpy() for variable in variables]
    for variable, value in zip(variables, first, strict=True):
        variable.assign(value)
    (found,) = Program(concrete).run(len(rows), [rows], threads)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    for variable, value in zip(variables, last, strict=True):
        np.testing.assert_allclose(variable.numpy(), value, rtol=1e-4, atol=1e-4)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def test_a_read_keeps_its_value_when_the_variable_changes():
    a, b = tf.Variable(normal(0, 20, 20)), tf.Variable(normal(1, 20, 20))

    def swap(x):
        old_a, old_b = a.read_value(), b.read_value()
        a.assign(old_b + x)
        b.assign(tf.transpose(old_a))
        a.assign_sub(tf.transpose(a.read_value()) / 2)
        return old_a - a

    assert_as_tensorflow(swap, [a, b], normal(2, 3, 20, 20))


def test_only_the_branch_that_is_taken_has_an_effect():
    count, total = tf.Variable(0), tf.Variable(np.zeros(40, np.float32))

    def step(x):
        def inner():
            total.assign_add(x)
            return tf.cond(count % 4 == 0, lambda: total.assign(total / 2) * 1, lambda: x * 3)

        before = total.read_value()
        result = tf.cond(count.assign_add(1) % 2 == 0, inner, lambda: -before)
        return result + before + total

    assert_as_tensorflow(step, [count, total], normal(0, 9, 40))


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_are_scheduled_without_a_race(seed):
    """Helpers come too late for so little work, so each part runs a whole phase before the next."""
    size = [16, 21, 40][seed % 3]
    variables = [tf.Variable(normal(seed + n, size, size)) for n in range(3)]

    def function(x):
        rng, values = np.random.default_rng(seed), [x]
        steps = [
            lambda a, b, v: tf.tanh(a + b),
            lambda a, b, v: a * tf.sin(v),
            lambda a, b, v: tf.matmul(a, b) / size,
            lambda a, b, v: tf.matmul(a, v, transpose_a=True) / size,
            lambda a, b, v: tf.transpose(a) - b / 2,
            lambda a, b, v: a - tf.reduce_mean(b, int(rng.integers(2)), keepdims=True),
            lambda a, b, v: tf.concat([a[1:], b[:1]], 0),
            lambda a, b, v: tf.reshape(tf.reshape(a, [-1]) * 0.9, [size, size]) + b[::-1] / 2,
            lambda a, b, v: v.assign(a / 2 + v / 2) * 1,
        ]
        for _ in range(40):
            a, b = (values[-1 - int(rng.integers(min(5, len(values))))] for _ in range(2))
            values.append(steps[rng.integers(len(steps))](a, b, variables[rng.integers(3)]))
        return tf.add_n(values[-5:])

    assert_as_tensorflow(function, variables, normal(seed, 2, size, size))


def test_an_optimizers_arithmetic_is_one_pass_over_the_weights():
    weights, mean, square = (tf.Variable(np.ones((64, 64), np.float32)) for _ in range(3))

    def step(gradient):
        mean.assign_add((gradient - mean) * 0.1)
        square.assign_add((gradient**2 - square) * 0.01)
        weights.assign_sub(mean / (tf.sqrt(square) + 1e-7))

    ((loop,),) = Program(traced(step, normal(0, 64, 64))).phases
    assert isinstance(loop, Loop) and (len(loop.reads), len(loop.writes)) == (4, 3)


def test_a_slower_core_gets_less_of_each_kernel():
    shares = Shares([Split.of_axis(256), Split.of_axis(21), UNSPLIT], 2)
    for _ in range(10):
        shares.record(np.diff(shares.bounds()[0]) * [1, 1.67])
    assert shares.bounds().tolist() == [[0, 160, 256], [0, 12, 21], [0, 1, 1]]


@pytest.mark.parametrize("seed", range(5))
def test_any_shares_cover_each_kernel_once_and_cut_it_at_granules(seed):
    rng = np.random.default_rng(seed)
    splits = [UNSPLIT, *(Split.of_axis(int(n)) for n in rng.integers(16, 2000, 30))]
    shares = Shares(splits, parts := int(rng.integers(2, 20)))
    for _ in range(5):
        shares.record(10 ** rng.uniform(0, 6, parts))
        for (length, granule), cuts in zip(splits, shares.bounds(), strict=True):
            assert (cuts[0], cuts[-1]) == (0, length) and (np.diff(cuts) >= 0).all()
            assert all(cut % granule == 0 or cut == length for cut in cuts)


def test_held_variables_reach_tensorflow_only_on_request():
    held, given = tf.Variable(0.0), tf.Variable(1.0)
    copies = ArrayCopies([held])
    program = Program(traced(lambda: held.assign_add(given) * 1), copies=copies)
    program.run(3, [])
    given.assign(10.0)
    assert program.run(1, [])[0] == 13 and held.numpy() == 0
    with copies.lent():
        assert held.numpy() == 13
        held.assign(-10.0)
    assert program.run(1, [])[0] == 0


def squaring():
    matrix = tf.Variable(np.eye(128, dtype=np.float32))
    count = tf.Variable(0)
    function = traced(lambda: (matrix.assign(matrix @ matrix), count.assign_add(1))[1] * 1)
    (program := Program(function)).run(0, [])
    return program, count, matrix


def test_other_python_threads_go_on_during_a_run():
    program, *_variables = squaring()
    is_inside, turns, driver = threading.Event(), 0, program._driver
    program._driver = lambda *arguments: (is_inside.set(), driver(*arguments), is_inside.clear())
    thread = threading.Thread(target=program.run, args=(5000, []))
    thread.start()
    while thread.is_alive():
        turns += is_inside.is_set()
    assert turns > 100


def test_a_run_goes_on_when_no_thread_can_be_started():
    program, count, _matrix = squaring()
    program._helpers.shutdown()
    program.run(5, [], threads=3)
    assert count.numpy() == 5


def test_ctrl_c_leaves_whole_calls_and_no_thread_at_work():
    program, count, _matrix = squaring()
    submit = program._helpers.submit
    program._helpers.submit = lambda *work: (submit(*work), signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        program.run(500, [], threads=2)
    assert count.numpy() == 500
