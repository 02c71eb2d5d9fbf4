"""Each op that the native learner compiles, against TensorFlow's, on seeded random shapes."""

import re
import zlib

import numpy as np
import pytest
import tensorflow as tf
from llvmlite import binding

from keras_rl_parallel.learner.native.codegen import jit
from keras_rl_parallel.learner.native.codegen.driver import emit_driver
from keras_rl_parallel.learner.native.codegen.loop_plan import plan_loop
from keras_rl_parallel.learner.native.codegen.products import ProductPlan
from keras_rl_parallel.learner.native.codegen.target import Target, host
from keras_rl_parallel.learner.native.kernels import Loop
from keras_rl_parallel.learner.native.ops import OPS
from keras_rl_parallel.learner.native.program import Program
from keras_rl_parallel.learner.native.tensors import UnsupportedError

raw = tf.raw_ops
SIZES = [1, 2, 3, 5, 8, 13, 16, 17, 31, 37, 64, 70]


def traced(function, *inputs):
    return tf.function(function, autograph=False).get_concrete_function(*inputs)


def assert_as_tensorflow(function, *inputs, target=None, rtol=2e-5, atol=2e-5):
    concrete = traced(function, *inputs)
    program = Program(concrete, target)
    expected = [x.numpy() for x in tf.nest.flatten(concrete(*map(tf.constant, inputs)))]
    alone, split = (program.run(1, [x[None] for x in inputs], threads) for threads in (1, 3))
    for wanted, found, again in zip(expected, alone, split, strict=True):
        assert (found[0].shape, found.dtype) == (wanted.shape, wanted.dtype)
        if found.dtype.kind == "f":
            np.testing.assert_allclose(found[0], wanted, rtol=rtol, atol=atol)
        else:
            np.testing.assert_array_equal(found[0], wanted)
        np.testing.assert_array_equal(found, again)


def with_gradients(function):
    def both(*inputs):
        floats = [x for x in inputs if x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            outputs = tf.nest.flatten(function(*inputs))
            values = [y for y in outputs if y.dtype.is_floating]
            uneven = [np.cos(np.arange(y.shape.num_elements())).reshape(y.shape) for y in values]
        # An op on constants would be left to TensorFlow, so these depend on an input.
        zero = tf.cast(tf.reshape(tf.cast(inputs[0], "float32"), [-1])[0] == 0.123, "float32")
        gradients = tape.gradient(values, floats, [zero + np.float32(x) for x in uneven])
        return outputs + [tf.convert_to_tensor(x) for x in gradients if x is not None]

    return both


class Draw:
    def __init__(self, name, repeat=0):
        self.rng = np.random.default_rng([zlib.crc32(name.encode()), repeat])

    def sizes(self, count, least=1):
        return [int(n) for n in self.rng.choice([n for n in SIZES if n >= least], count)]

    def floats(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def ints(self, low, high, *shape, dtype=np.int32):
        return self.rng.integers(low, high, shape).astype(dtype)


UNARY = [
    *(tf.abs, tf.math.ceil, tf.cos, tf.nn.elu, tf.math.erf, tf.math.erfc, tf.exp, tf.math.expm1),
    *(tf.floor, tf.negative, tf.nn.relu, tf.round, tf.nn.selu, tf.sigmoid, tf.sign, tf.sin),
    *(tf.nn.softplus, tf.nn.softsign, tf.square, tf.tanh, tf.nn.leaky_relu, tf.nn.relu6),
]
OF_POSITIVES = [tf.math.log, tf.math.log1p, tf.sqrt, tf.math.rsqrt, tf.math.reciprocal]
BINARY = [tf.add, tf.subtract, tf.multiply, tf.maximum, tf.minimum, tf.math.squared_difference]
COMPARISONS = [tf.equal, tf.not_equal, tf.less, tf.less_equal, tf.greater, tf.greater_equal]


def unary(draw):
    def function(x):
        positive = tf.abs(x) + 0.5
        backward = [f(gradients=x, outputs=tf.sin(x)) for f in (raw.EluGrad, raw.SeluGrad)]
        backward.append(raw.SoftplusGrad(gradients=x, features=tf.sin(x)))
        others = [
            tf.atanh(tf.sin(x) * 0.9),
            x**2,
            x**3,
            positive**1.7,
            tf.nn.gelu(x),
            tf.nn.silu(x),
        ]
        return [f(x) for f in UNARY] + [f(positive) for f in OF_POSITIVES] + others + backward

    return function, 2 * draw.floats(*draw.sizes(2))


def binary(draw):
    def function(x, y, z):
        away = tf.abs(y) + 0.5
        holes = tf.nn.relu(tf.round(y))
        return [
            *(f(x, y) for f in BINARY),
            *(x / away, tf.math.divide_no_nan(x, holes), tf.math.multiply_no_nan(x, holes)),
            *(raw.Add(x=x, y=y), tf.add_n([x, x * y, x]), away**z, tf.nn.bias_add(x, z)),
            *(tf.where(x > y, x, z), raw.Select(condition=x[:, 0, 0] > 0, x=x, y=-x)),
            tf.nn.bias_add(x, y[:, 0], data_format="NCHW"),
        ]

    a, b, c = draw.sizes(3)
    return function, draw.floats(min(a, 5), b, c), draw.floats(b, 1), draw.floats(c)


def whole_numbers(draw):
    def function(i, j, x, pixels):
        y, long = tf.cast(2 * j + 1, "float32"), tf.cast(i, "int64")
        return [
            *(f(i, j) for f in BINARY + COMPARISONS),
            *(f(tf.round(x), y) for f in COMPARISONS),
            *(i // (2 * j + 1), i % (2 * j + 1), long % 3, tf.abs(i), tf.sign(i), -long),
            *(x // y, tf.stop_gradient(x) % y, tf.cast(x, "int32"), tf.cast(x, "int64")),
            *((i > 0) & (j > 0), (i > 0) | (j > 0), ~(i > 0), tf.cast(i, "bool")),
            *(tf.cast(pixels, "float32"), tf.cast(pixels, "int32"), tf.cast(i > 0, "float32")),
            *(tf.cast(long, "int32"), tf.cast(long, "float32")),
        ]

    shape = draw.sizes(2)
    whole = [draw.ints(-9, 9, *shape), draw.ints(-3, 3, *shape)]
    return function, *whole, 3 * draw.floats(*shape), draw.ints(0, 256, *shape, dtype=np.uint8)


def reductions(draw):
    axes = [int(axis) for axis in draw.rng.choice([-3, 1, 2], draw.rng.integers(1, 4), False)]

    def function(x):
        plain = (tf.reduce_sum, tf.reduce_max, tf.reduce_min, tf.reduce_mean)
        return [
            *(
                f(x / 8, axes, keepdims=keeps)
                for f, keeps in zip(plain, [True, False] * 2, strict=True)
            ),
            *(tf.reduce_any(x > 2, axes), tf.reduce_all(x < 2, axes), tf.nn.l2_loss(x / 8)),
            tf.reduce_prod(tf.stop_gradient(1 + x / 1000), axes[0]),
            *(tf.argmax(tf.round(x), axes[0]), tf.argmin(x, axes[0], output_type="int32")),
            *(tf.nn.softmax(30 * x), tf.nn.log_softmax(x), tf.nn.softmax(x, axis=1)),
            *(tf.cumsum(x[:2], 1), tf.cumsum(x[:2], -1, exclusive=True, reverse=True)),
        ]

    return function, draw.floats(*draw.sizes(3))


def views(draw):
    a, b, c = draw.sizes(3, least=3)

    def function(x):
        flipped = tf.transpose(x, [2, 0, 1])
        return [
            *(flipped, tf.reshape(flipped, [-1, b]), tf.reshape(flipped, [-1]), tf.reverse(x, [1])),
            *(x[1], x[:, -1], x[..., ::-2], x[None, 1:, ..., None, :2], x[:, 1:-1, 0], x[:0]),
            *(tf.squeeze(x[:1, :, :1]), tf.squeeze(x[:1], 0), tf.expand_dims(x, -2)),
            *(
                tf.tile(x[:2, :1], [2, 3, 1]),
                tf.broadcast_to(x[0, 0], [b, c]),
                tf.fill([3], x[0, 0, 0]),
            ),
            *(tf.pad(x, [[0, 0], [1, 2], [3, 0]]), tf.slice(x, [1, 0, 1], [-1, 2, 1])),
            *(
                tf.stack([x, -x], -2),
                tf.concat([x, x[:, :1], x[:, :0]], 1),
                tf.unstack(x[:, :2], axis=1),
            ),
            *(tf.split(x[:2], 2), tf.split(x, [1, -1, 1], axis=-1), tf.identity_n([x, x])),
            *(
                raw.Shape(input=x),
                raw.ShapeN(input=[x, x[0]]),
                raw.Size(input=x),
                raw.Rank(input=x),
            ),
            *(raw.ZerosLike(x=x), raw.OnesLike(x=x), tf.ensure_shape(x, [a, b, c])),
            *(tf.stop_gradient(f(input=x)) for f in (raw.Snapshot, raw.PreventGradient)),
        ]

    return function, draw.floats(a, b, c)


def lookups(draw):
    batch, rows, width = draw.sizes(3, least=2)

    def function(table, indices, values):
        return [
            *(tf.gather(table, indices), tf.gather(table, indices[0, 0])),
            *(tf.gather(tf.transpose(table), indices[:, 0], axis=1), tf.gather(table > 0, indices)),
            tf.gather(tf.stop_gradient(values), indices, batch_dims=1),
            tf.gather(tf.stop_gradient(values), indices[:, 0], axis=1, batch_dims=1),
            *(tf.one_hot(indices - 1, rows), tf.one_hot(tf.cast(indices, "uint8"), rows, 2, -1, 0)),
            tf.math.unsorted_segment_sum(tf.stop_gradient(values), indices[:, 1], rows),
        ]

    return (
        function,
        draw.floats(rows, width),
        draw.ints(0, rows, batch, 2),
        draw.floats(batch, rows, 3),
    )


def products(draw):
    rows, depth, columns = draw.sizes(3)

    def function(a, b, stacked):
        return [
            tf.matmul(a, b),
            tf.matmul(b, a, transpose_a=True, transpose_b=True),
            raw.BatchMatMulV2(x=stacked, y=b),
            tf.matmul(stacked, stacked, adjoint_b=True),
        ]

    return (
        function,
        draw.floats(rows, depth),
        draw.floats(depth, columns),
        draw.floats(rows, 3, depth),
    )


def large_products(draw):
    rows, depth, columns = (draw.ints(*pair).item() for pair in [(5, 65), (400, 600), (330, 400)])
    return tf.matmul, draw.floats(rows, depth) / 8, draw.floats(depth, columns) / 8


def images(draw):
    batch, channels, filters = draw.sizes(3)
    size, strides = (draw.ints(1, 4, 2).tolist() for _ in range(2))
    padding = str(draw.rng.choice(["SAME", "VALID"]))

    def function(x, kernel):
        return [
            tf.nn.conv2d(x, kernel, strides, padding),
            tf.nn.max_pool2d(x, size, strides, padding),
            tf.nn.max_pool2d(tf.nn.relu(x), 2, 2, "VALID"),
            tf.nn.avg_pool2d(x, size, strides, padding),
        ]

    plane = draw.ints(3, 9, 2)
    return (
        function,
        draw.floats(batch, *plane, channels) / 4,
        draw.floats(*size, channels, filters) / 4,
    )


def random_numbers(draw):
    shape = draw.sizes(2)

    def function(seed):
        normal = tf.random.stateless_normal(shape, tf.cast(seed, "int32"))
        return [tf.random.stateless_uniform(shape, seed), normal]

    return function, draw.ints(-(2**40), 2**40, 2, dtype=np.int64)


def special_values(_):
    def function(x):
        tests = [tf.math.is_nan, tf.math.is_inf, tf.math.is_finite]
        curves = [tf.exp, tf.math.expm1, tf.math.log, tf.math.log1p, tf.tanh, tf.sigmoid, tf.sqrt]
        return [f(tf.stop_gradient(x)) for f in [*tests, *curves, tf.nn.softplus, tf.math.erfc]]

    sizes = np.array(
        [0, 1e-30, 1e-6, 0.34, 0.36, 1, 9, 20, 87, 88.5, 89, 200, 1e30, np.inf, np.nan]
    )
    return function, np.concatenate([sizes, -sizes], dtype=np.float32)


CASES = [unary, binary, whole_numbers, reductions, views, lookups, random_numbers, special_values]
CASES += [products, large_products, images]
REPEATS = {products: 12, images: 8, reductions: 6, special_values: 1}


def case_for(make, repeat):
    function, *inputs = make(Draw(make.__name__, repeat))
    return with_gradients(function), *inputs


@pytest.mark.parametrize(
    ("make", "repeat"), [(make, n) for make in CASES for n in range(REPEATS.get(make, 2))]
)
def test_ops_and_their_gradients_equal_tensorflows(make, repeat):
    assert_as_tensorflow(*case_for(make, repeat), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("repeat", range(4))
def test_images_with_channels_first_give_what_they_give_with_channels_last(repeat):
    draw = Draw("layouts", repeat)
    (batch, channels, filters), size = draw.sizes(3), draw.ints(1, 4, 2).tolist()
    options = {"strides": draw.ints(1, 4, 2).tolist(), "padding": ["SAME", "VALID"][repeat % 2]}

    def in_layout(layout, there, back):
        def function(x, kernel):
            x, given = tf.transpose(x, there), options | {"data_format": layout}
            pooled = [pool(x, size, **given) for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d)]
            return [tf.transpose(y, back) for y in [tf.nn.conv2d(x, kernel, **given), *pooled]]

        return with_gradients(function)

    inputs = draw.floats(batch, 5, 7, channels) / 4, draw.floats(*size, channels, filters) / 4
    program = Program(traced(in_layout("NCHW", [0, 3, 1, 2], [0, 2, 3, 1]), *inputs))
    expected = in_layout("NHWC", [0, 1, 2, 3], [0, 1, 2, 3])(*map(tf.constant, inputs))
    for found, wanted in zip(program.run(1, [x[None] for x in inputs], 3), expected, strict=True):
        np.testing.assert_allclose(found[0], wanted, rtol=1e-4, atol=1e-4)


def test_the_cases_compile_every_op(monkeypatch):
    unused = set(OPS)

    def noting(name, op):
        return lambda *arguments: unused.discard(name) or op(*arguments)

    for name, op in [*OPS.items()]:
        monkeypatch.setitem(OPS, name, noting(name, op))
    for make in CASES:
        Program(traced(*case_for(make, 0)))
    assert unused == set()


@pytest.mark.parametrize("widths", [(4, (8,)), (4, (16,)), (8, (16,)), (16, (16, 32, 64))], ids=str)
@pytest.mark.parametrize("make", [binary, reductions, products, large_products, images])
def test_the_code_for_other_vector_widths_is_right_too(make, widths):
    target = Target(*host()[:3], *widths)  # LLVM fits any width to this processor.
    case = case_for(make, 100 + target.panels[-1])
    assert_as_tensorflow(*case, target=target, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not host().is_x86, reason="It runs the instructions of the first x86-64.")
@pytest.mark.parametrize("make", [unary, whole_numbers, products])
def test_a_processor_without_avx_gets_code_that_it_can_run(make):
    target = Target.of(host().triple, "x86-64", "")
    assert_as_tensorflow(*case_for(make, 7), target=target, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "instruction"),
    [
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f", r"vfmadd\d+ps.*%zmm"),
        ("x86_64-pc-windows-msvc", "haswell", "+avx,+avx2,+fma", r"vfmadd\d+ps.*%ymm"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", r"fmla\s+v\d+\.4s"),
        ("arm64-apple-darwin", "apple-m1", "", r"fmla(\.4s|\s+v\d+\.4s)"),
    ],
)
def test_other_processors_get_their_own_vector_instructions(triple, cpu, features, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = Target.of(triple, cpu, features)
    x = np.zeros((20, 64), np.float32)
    kernels = [k for phase in Program(traced(tf.tanh, x), target).phases for k in phase]
    (loop,) = [plan_loop(kernel)[0] for kernel in kernels if isinstance(kernel, Loop)]
    for source in (loop, ProductPlan(target.panels[-1])):
        module = jit.module_of({"kernel": source, "driver": emit_driver}, target)
        assert re.search(instruction, jit.machine_of(target).emit_assembly(module))


@pytest.mark.skipif(not host().is_x86, reason="It reads x86's assembly.")
@pytest.mark.parametrize("features", ["+avx512f", "+avx,+avx2,+fma"])
@pytest.mark.parametrize("cpu", ["haswell", "znver3"])
def test_a_product_keeps_its_vectors_in_registers(cpu, features):
    target = Target.of(host().triple, cpu, features)
    for width in target.panels:
        module = jit.module_of({"kernel": ProductPlan(width)}, target)
        blocks = re.split(r"LBB\d+_\d+:", jit.machine_of(target).emit_assembly(module))
        inner_loops = "".join(block for block in blocks if "vfmadd" in block)
        assert "vfmadd" in inner_loops
        assert not re.findall(r"[yz]mm\d+, -?\d*\(%rsp\)", inner_loops)


@pytest.mark.parametrize(
    ("function", "exact", "low", "high"),
    [
        (tf.exp, np.exp, -87, 88),
        (tf.math.expm1, np.expm1, -2, 2),
        (tf.math.log, np.log, 1e-6, 3),
        (tf.math.log1p, np.log1p, -0.99, 1),
        (tf.tanh, np.tanh, -12, 12),
        (tf.sigmoid, lambda x: 1 / (1 + np.exp(-x)), -80, 30),
        (tf.nn.softplus, lambda x: np.logaddexp(0, x), -80, 30),
    ],
)
def test_elementary_functions_are_within_a_few_roundings(function, exact, low, high):
    x = np.linspace(low, high, 20_001, dtype=np.float32)
    (found,) = Program(traced(function, x)).run(1, [x[None]])
    np.testing.assert_allclose(found[0], exact(x.astype(np.float64)), rtol=5e-7)


def test_a_nan_is_not_lost_in_a_maximum():
    def function(x):
        pairs = [f(*pair) for f in (tf.maximum, tf.minimum) for pair in [(x, 0.0), (0.0, x)]]
        return [tf.nn.relu(x), tf.nn.relu6(x), tf.reduce_max(x), tf.reduce_min(x), *pairs]

    x = np.where(np.arange(40) == 21, np.nan, 1).astype(np.float32)
    outputs = Program(traced(function, x)).run(1, [x[None]])
    assert [int(np.isnan(each).sum()) for each in outputs] == [1] * 8


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (tf.sort, "the op TopKV2"),
        (lambda x: tf.cast(x, "float64") * 2, "numbers in float64"),
        (lambda x: x + tf.random.normal([4]), "the op RandomStandardNormal"),
        (lambda x: x[tf.argmax(x)], "depends on the data"),
        (lambda x: tf.while_loop(lambda y: y[0] < 9, lambda y: [y + 1], [x]), "While"),
        (lambda x: tf.gather(tf.ones([10**5, 8]) * x[0], tf.cast(x, "int32")), "large table"),
    ],
)
def test_what_is_not_compiled_is_refused_by_name(function, reason):
    with pytest.raises(UnsupportedError, match=reason):
        Program(traced(function, np.ones(4, np.float32)))
