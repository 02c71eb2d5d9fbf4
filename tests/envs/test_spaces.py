"""Structured observations, action masks, images and normalization."""

import tracemalloc

import keras
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from helpers import QUIET, small_agent, spaces_of
from keras import layers

import keras_rl_parallel as krp
from keras_rl_parallel.actors.programs import NumpyProgram
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.envs.actions import DiscreteActions
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.replay.chunk import Chunk
from keras_rl_parallel.replay.statistics import Moments
from keras_rl_parallel.replay.storage import Storage

PAIR = spaces.Dict([("speed", spaces.Box(0, 1, (2,))), ("goal", spaces.Box(0, 1, (2,)))])


@pytest.mark.parametrize("form", ["dict", "named", "partly", "in turn", "subclassed"])
def test_each_part_reaches_its_own_input(form):
    class Difference(keras.Model):
        def call(self, x):
            return same(x["speed"] - x["goal"])

    same = layers.Dense(2, kernel_initializer="identity")
    names = {"in turn": (None, None), "partly": ("speed_input", "aim")}.get(form, ("speed", "goal"))
    speed, goal = (keras.Input((2,), name=name) for name in names)
    inputs = {
        "dict": {"goal": goal, "speed": speed},
        "named": [goal, speed],
        "partly": [goal, speed],
    }.get(form, [speed, goal])
    model = Difference() if form == "subclassed" else keras.Model(inputs, same(speed - goal))
    model.same = same
    agent = small_agent(toy_envs.Sampled(PAIR), model=model)
    batch = {"goal": [[0, 1], [0, 0]], "speed": [[0, 0], [0, 1]]}
    assert agent.predict(batch).tolist() == [0, 1]
    stored = run_of(agent).algorithm.spaces.observation.convert({"speed": [1, 0.5], "goal": [0, 1]})
    np.testing.assert_allclose(
        run_of(agent).models.live.for_actors().compile()(stored[None]), [[1, -0.5]]
    )


def test_continuous_agent_takes_nested_observations():
    env = toy_envs.Sampled(spaces.Tuple([spaces.Discrete(3), PAIR]), spaces.Box(0, 1, (1,)))
    agent = krp.SAC(env, hidden=[4], batch_size=8, normalize_observations=True)
    agent.fit(30, actors=0, **QUIET)
    agent.save("model.h5")
    observation = env.observe()
    loaded = krp.load("model.h5", env)
    assert loaded.predict(observation) == agent.predict(observation)
    assert (
        run_of(loaded).models.network("critic").describe()
        == run_of(agent).models.network("critic").describe()
    )


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"speed": [0, 0]}, "does not have the parts of Dict"),
        ({"speed": [0, 0], "goal": [0, np.nan]}, r"part 'goal' that holds nan at element \[1\]"),
    ],
)
def test_fault_in_a_part_is_named(observation, message):
    with pytest.raises(ValueError, match=message):
        Spaces.of(toy_envs.Sampled(PAIR)).observation.convert(observation)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Text(5),
        spaces.Dict(path=spaces.Sequence(spaces.Discrete(2))),
        spaces.Graph(spaces.Discrete(2), None),
    ],
)
def test_spaces_of_no_fixed_size_are_refused(space):
    with pytest.raises(ValueError, match=r"fixed size.*padded array"):
        krp.D3QN(toy_envs.Sampled(space))


def test_multi_discrete_actions_are_learned_up_to_the_limit():
    class Combination(toy_envs.Match):
        action_space = spaces.MultiDiscrete([2, 3, 6], start=[0, -1, 0])

        def reward(self, action):
            return float(np.mean(action == [self.cue, -self.cue, 4]))

    agent = small_agent(Combination, gamma=0, epsilon_end=0.5)
    agent.fit(2000, actors=0, **QUIET)
    assert agent.predict(np.eye(2)).tolist() == [[0, 0, 4], [1, -1, 4]]
    assert agent.predict([1, 0], action_mask=([0, 1], [1, 1, 1], [1] * 6)).tolist()[0] == 1
    with pytest.raises(ValueError, match=r"8,192 combinations.*limit is 4,096"):
        krp.D3QN(toy_envs.Sampled(PAIR, spaces.MultiBinary(13)))


def test_masks_of_multi_discrete_actions_in_each_form():
    actions, joint = DiscreteActions((2, 3), (0, 0), (2,)), [[0, 0, 0], [1, 0, 1]]
    for mask in (([0, 1], [1, 0, 1]), np.int8([0, 1, 1, 0, 1]), joint, np.array(joint, bool)):
        assert np.flatnonzero(~actions.masked_by(mask)).tolist() == [3, 5]


def test_masks_hold_in_exploration_evaluation_targets_and_checkpoints():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(3, use_bias=False)])
    model.set_weights([np.array([[0, 50, 50], [50, 0, 50]])])
    # With no decay, the forbidden actions stay at 50, where any target that used them would show.
    settings = {"gamma": 0.5, "tau": 0.2, "learning_rate": 0.03, "weight_decay": 0.0}
    agent = small_agent(lambda: toy_envs.Masked(99), model=model, **settings)
    options = {"actors": 0, "envs_per_actor": 3, "max_episode_steps": 7, "run_dir": "run"}
    assert agent.fit(1500, verbose=0, **options).restarts == 0
    np.testing.assert_allclose(model(np.eye(2)), [[2, 50, 50], [50, 2, 50]], atol=0.05)
    steps = run_of(krp.load("run")).buffer.sample(1, 500).transitions
    np.testing.assert_equal(~steps.next_masked[..., :2], steps.next_observation == 1)
    assert small_agent(toy_envs.Masked).evaluate(2, actors=0, verbose=0).mean == 5


@pytest.mark.parametrize(
    ("mask", "message"), [([0, 0], "allows no action"), ([1], "each of the 2")]
)
def test_unusable_mask_is_an_env_fault(mask, message):
    env = toy_envs.Toy()
    env.info = lambda: {"action_mask": mask}
    with pytest.raises(krp.EnvError, match=message):
        small_agent(env).evaluate(1, actors=0, verbose=0)


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((4, 84, 84), (8, 8, 4)),
        ((60, 80, 3), (8, 8, 3)),
        ((2, 20, 20, 3), (4, 4, 6)),
        ((9, 9), (3, 3, 1)),
        ((10, 10, 12), (3, 3, 12)),
    ],
)
def test_images_of_any_layout_get_convolutions_that_run_in_numpy(shape, kernel):
    agent = krp.D3QN(toy_envs.Sampled(spaces.Box(0, 255, shape, np.uint8)))
    assert agent.model.weights[0].shape[:3] == kernel and agent.config.updates_per_step == 0.25
    assert isinstance(run_of(agent).models.live.program, NumpyProgram)


@pytest.mark.parametrize("axis", [0, -1])
def test_stacked_frames_are_stored_once_and_come_back_whole(axis):
    frames = np.random.default_rng(0).integers(256, size=(603, 84, 84), dtype=np.uint8)
    stacks = np.stack([frames[i : i + 600] for i in range(4)], axis=1 if axis == 0 else -1)
    tracemalloc.start()
    storage, copy = (
        Storage(spaces_of(stacks.shape[1:], "uint8"), 300, n_step=2, gamma=1) for _ in "12"
    )
    for start in range(0, 590, 10):
        steps, one = np.arange(start, start + 10), np.ones(1, int)
        final, continues = stacks[None, start + 10], one * start > 0
        storage.add(Chunk(stacks[steps], steps, steps, 10 * one, 0 * one, final, one, continues))
    assert tracemalloc.get_traced_memory()[0] < 1.1 * frames.nbytes
    tracemalloc.stop()
    exported = storage.export_rows(np.arange(storage.oldest, storage.written))
    assert sum(array.nbytes for array in exported.values()) < 1.05 * 300 * frames[0].nbytes
    copy.import_rows(storage.oldest, storage.written, [exported])
    for each in (storage, copy):
        steps = each.gather(np.flatnonzero(each.has_step).reshape(13, 23))
        np.testing.assert_array_equal(steps.observation, stacks[steps.action], strict=True)
        np.testing.assert_array_equal(
            steps.next_observation, stacks[np.minimum(steps.action + 2, 590)]
        )


def test_moments_match_numpy_far_from_zero():
    values = np.float32(1e4 + np.random.default_rng(0).normal(size=(1000, 2)) * [1, 0.01])
    moments = Moments(spaces_of((2,)).observation)
    for part in np.split(values, [1, 10, 400]):
        moments.add(part)
    exact = values.astype(float)
    np.testing.assert_allclose(moments.statistics(), [*exact.mean(0), *exact.var(0)], rtol=1e-6)
