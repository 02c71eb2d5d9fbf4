"""Random models of the supported layers give the same outputs in NumPy as in Keras."""

import random

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_rl_parallel.actors.operations import ACTIVATIONS, FUNCTIONS
from keras_rl_parallel.envs.observations import ArraySpec, NestedSpec, split_leaves
from keras_rl_parallel.networks.translation import probe_observations, translate
from keras_rl_parallel.networks.validation import bind
from keras_rl_parallel.networks.weights import read_weights

MODELS = 60


def anywhere(dice, x):
    width = x.shape[-1]
    return dice.choice(
        [
            lambda: layers.Dense(
                dice.randint(2, 5), dice.choice([*ACTIVATIONS]), dice.random() < 0.8
            ),
            lambda: layers.Activation(dice.choice([*ACTIVATIONS])),
            lambda: layers.Dense(3, layers.LeakyReLU(0.3)),
            lambda: dice.choice([layers.ReLU(), layers.ReLU(0.5), layers.ReLU(negative_slope=0.1)]),
            lambda: dice.choice([layers.ELU(0.5), layers.PReLU(), layers.Softmax()]),
            lambda: dice.choice([layers.Dropout(0.5), layers.GaussianNoise(1), layers.Identity()]),
            lambda: layers.BatchNormalization(
                center=dice.random() < 0.5, scale=dice.random() < 0.5
            ),
            lambda: layers.LayerNormalization(center=dice.random() < 0.5, epsilon=0.1),
            lambda: layers.Normalization(mean=[0.3] * width, variance=[*range(1, width + 1)]),
            lambda: layers.Rescaling([dice.random() for _ in range(width)], -0.2),
            lambda: layers.Permute(dice.sample(range(1, len(x.shape)), len(x.shape) - 1)),
            lambda: keras.Sequential([layers.Dense(4), layers.Activation("tanh")]),
        ]
    )()(x)


def spatial(dice, x):
    kind = f"{len(x.shape) - 2}D"
    size = [dice.randint(1, min(3, side)) for side in x.shape[1:-1]]
    options = {"strides": dice.randint(1, 2), "padding": dice.choice(["same", "valid"])}
    name = dice.choice(["Conv", "Conv", "MaxPooling", "AveragePooling"])
    arguments = (dice.randint(1, 3), size) if name == "Conv" else (size,)
    return getattr(layers, name + kind)(*arguments, **options)(x)


def flat(dice, x):
    if len(x.shape) == 3 and x.shape[1] > 2:
        x = layers.Cropping1D(dice.choice([(0, 1), (1, 0), (1, 1)]))(x)
    if len(x.shape) in (3, 4) and dice.random() < 0.4:
        return getattr(
            layers, f"Global{dice.choice(['Max', 'Average'])}Pooling{len(x.shape) - 2}D"
        )()(x)
    return dice.choice([layers.Flatten(), layers.Reshape((-1,))])(x)


def merged(dice, x):
    shared = layers.Dense(x.shape[-1], "tanh")
    a, b = shared(x), shared(layers.Dense(x.shape[-1])(x))
    merging = ["Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate"]
    if dice.random() < 0.6:
        return getattr(layers, dice.choice(merging))()([a, b])
    reduce = dice.choice([ops.mean, ops.max, ops.sum])
    return (1 - a) / 3 + b - 2 * reduce(b, axis=1, keepdims=True)


def random_model(dice):
    leaves, inputs, branches = [], [], []
    for _ in range(dice.randint(1, 3)):
        shape = dice.choice([(), (3,), (6, 2), (7, 5, 2)])
        leaves.append(ArraySpec(shape, "float32") if shape else ArraySpec((), "int64", (4,), (0,)))
        inputs.append(x := keras.Input(shape))
        if not shape:
            encodings = [layers.CategoryEncoding(4, mode) for mode in ("one_hot", "multi_hot")]
            encode = dice.choice([layers.Embedding(4, 3), *encodings])
            x = encode(layers.Reshape((1,))(x) if encode is encodings[1] else x)
        for _ in range(dice.randint(1, 4)):
            x = dice.choice([anywhere, spatial if len(x.shape) > 2 else anywhere])(dice, x)
        branches.append(flat(dice, x))
    inner = keras.Input((sum(branch.shape[1] for branch in branches),))
    head = keras.Model(inner, anywhere(dice, merged(dice, anywhere(dice, inner))))
    model = keras.Model(inputs, head(layers.Concatenate()(branches) if leaves[1:] else branches[0]))
    return model, NestedSpec("Tuple", tuple(range(len(leaves))), tuple(leaves))


def test_random_models_equal_keras_and_cover_every_operation():
    used = set()
    for seed in range(MODELS):
        model, spec = random_model(random.Random(seed))
        rng = np.random.default_rng(seed)
        for weight in model.weights:
            values = 0.5 * rng.normal(size=weight.shape)
            weight.assign(np.abs(values) + 0.1 if "variance" in weight.name else values)
        program = translate(bind(model, spec), model.weights)
        observations = probe_observations(spec)
        expected = model(split_leaves(observations))
        actual = program.bind(read_weights(model.weights))(observations)
        np.testing.assert_allclose(
            actual, expected, 1e-4, 1e-4, err_msg=f"seed {seed}", strict=True
        )
        used |= {operation.function for operation in program.operations}
    cells = {"lstm_step", "gru_step"}  # They have a state, and are tested with the agents' memory.
    assert used >= set(FUNCTIONS) - set(ACTIVATIONS) - cells


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_equals_keras(name):
    x = np.float32([np.linspace(-8, 8, 33), np.linspace(-500, 500, 33)])
    np.testing.assert_allclose(
        ACTIVATIONS[name](x), getattr(keras.activations, name)(x), 1e-5, 1e-5
    )
