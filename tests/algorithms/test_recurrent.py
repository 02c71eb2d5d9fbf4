"""Agents with a memory: their cells, their sequences, and the state that users carry."""

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from helpers import SYNC, Interrupt, learner_of, run_block, spaces_of

import keras_rl_parallel as krp
from keras_rl_parallel.actors.programs import NumpyProgram
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.algorithms.d3qn import sequence_targets
from keras_rl_parallel.networks.recurrent import over_sequences, unrolled
from keras_rl_parallel.replay.chunk import CUT, OPEN, TERMINATED, Chunk
from keras_rl_parallel.replay.scaling import Scaling
from keras_rl_parallel.replay.sequences import SequenceBuffer
from keras_rl_parallel.replay.storage import Storage

SMALL = {"hidden": (16,), "recurrent_units": 8, "sequence_length": 8, "batch_size": 64, "seed": 0}


class Cue(gymnasium.Env):
    """The fourth action must repeat the first observation."""

    observation_space = spaces.Dict(
        state=spaces.Box(0, 100, (1,), np.float64), time=spaces.Discrete(5)
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return {"state": np.array([100.0 * self.cue]), "time": 0}, {}

    def step(self, action):
        self.time += 1
        reward = float(self.time == 4 and action == self.cue)
        return {"state": np.array([50.0]), "time": self.time}, reward, self.time == 4, False, {}


def with_random_weights(kind):
    agent = krp.D3QN(spaces_of((3,)), recurrent=kind, normalize_observations=False, **SMALL)
    network, rng = run_of(agent).models.network("model"), np.random.default_rng(0)
    network.model.set_weights([rng.normal(0, 0.5, w.shape) for w in network.model.get_weights()])
    return agent, network, rng.normal(size=(2, 8, 3)).astype(np.float32)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_numpy_step_equals_keras_over_a_sequence(kind):
    agent, network, observations = with_random_weights(kind)
    actor = run_of(agent).models.live.for_actors()
    assert isinstance(actor.program, NumpyProgram)
    features = network.model.get_layer("hidden_layer_1")(observations)
    layer = getattr(keras.layers, kind.upper())(8, return_state=True)
    layer.build(features.shape)
    layer.set_weights(network.model.get_layer("memory").get_weights())
    state = np.zeros((2, network.state_size), np.float32)
    for time in range(8):
        q, _ = agent.model([observations[:, time], state])
        outputs, state = np.split(actor.compile()([observations[:, time], state]), [2], axis=1)
        np.testing.assert_allclose(outputs, q, atol=1e-5)
    np.testing.assert_allclose(state, np.hstack(layer(features)[1:]), atol=1e-5)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_pass_over_sequences_equals_single_steps_and_restarts_where_told(kind):
    _, network, observations = with_random_weights(kind)
    rows, keeps = (
        observations.reshape(16, 3),
        np.float32(np.isin(range(16), (0, 3, 8), invert=True)),
    )
    starts = np.zeros((16, network.state_size), np.float32)
    starts[[0, 8]] = 0.5
    expected, state = [], starts[0]
    for row, keep, start in zip(rows, keeps, starts, strict=True):
        expected.append(network([row[None], (state if keep else start)[None]])[0].numpy())
        state = expected[-1][2:]
    with over_sequences(network, 8, tf.constant(keeps), tf.constant(starts)):
        np.testing.assert_allclose(network([rows, starts]), expected, atol=1e-5)
        with unrolled():
            np.testing.assert_allclose(network([rows, starts]), expected, atol=1e-5)


def test_sequence_targets_by_hand():
    reward, value = tf.constant([[1.0, 2, 4, 8, 0]]), tf.constant([[0.0, 100, 200, 400, 800]])
    discount = tf.constant([[0.5, 0.5, 0, 0.5, 0]])  # The third terminates.
    is_followed = tf.constant([[True, True, True, True, False]])
    targets = [sequence_targets(reward, discount, value, is_followed, n)[0, :4] for n in (1, 2, 9)]
    np.testing.assert_allclose(targets, [[51, 102, 4, 408], [52, 4, 4, 408], [3, 4, 4, 408]])


def test_sequences_equal_those_of_a_naive_twin():
    """An observation is an episode's number and a step's, and the memory is the step's too."""
    rng, storage = np.random.default_rng(0), Storage(spaces_of((2,)), 300, n_step=1, gamma=0.5)
    buffer = SequenceBuffer(storage, rng, Scaling(), length=6, burn_in=2)
    steps, endings, playing = {}, {}, {}
    for number in range(300):
        stream, count, ending = (
            rng.integers(3),
            rng.integers(1, 5),
            rng.choice([OPEN] * 3 + [TERMINATED, CUT]),
        )
        episode = playing.pop(stream, number)
        first = steps.get(episode, 0)
        steps[episode], endings[episode] = first + count, ending
        playing |= {stream: episode} if ending == OPEN else {}
        seen = np.float32([[episode, first + n] for n in range(count + 1)])
        rest = [np.array([each]) for each in (count, ending, seen[-1], stream, first > 0)]
        actions, extras = np.zeros(count, int), {"memory": seen[:-1, 1:]}
        buffer.add(Chunk(seen[:-1], actions, seen[:-1, 1], *rest, extras=extras))
    sample = buffer.sample(100, 60).mapped(lambda x: x.reshape(1000, 6, *x.shape[2:]))
    drawn, trained = sample.transitions, set()
    for n, sequence in enumerate(drawn.observation.astype(int).tolist()):
        expected, age = None, 0
        for place, (episode, step) in enumerate(sequence):
            assert [episode, step] == expected if expected else place == 0 or step == 0
            age = age + 1 if expected else 99 * (step == 0)
            assert drawn.extras["keeps"][n, place] == bool(expected)
            assert drawn.extras["memory"][n, place] == (0 if expected else step)
            terminates = step == steps[episode] - 1 and endings[episode] == TERMINATED
            has_step = step < steps[episode]
            has_target = has_step and (terminates or place < 5)
            assert drawn.extras["has_target"][n, place] == has_target
            assert (sample.weights[n, place] > 0) == (has_target and age >= 2)
            if has_step:
                assert (drawn.reward[n, place], drawn.discount[n, place]) == (
                    step,
                    0.5 - terminates / 2,
                )
            trained |= {(episode, step)} if sample.weights[n, place] else set()
            expected = [episode, step + 1] if has_step and not terminates else None
    assert len(trained) > 0.9 * storage.steps


def play(act, reset, episodes=20):
    env, total = Cue(), 0
    for seed in range(episodes):
        observation, _ = env.reset(seed=seed)
        reset()
        for _ in range(4):
            observation, reward, *_ = env.step(act(observation))
        total += reward
    return total / episodes


@pytest.mark.parametrize(("algorithm", "kind"), [(krp.PPO, "lstm"), (krp.D3QN, "gru")])
def test_it_recalls_a_cue_after_a_resume_and_so_do_its_policy_and_its_files(algorithm, kind):
    def fit(**options):
        ratio = {"updates_per_step": 0.25} if algorithm is krp.D3QN else {}
        agent = algorithm(Cue, recurrent=kind, learning_rate=1e-2, **SMALL, **ratio)
        agent.fit(4000, **SYNC | {"run_dir": "run", "resume": True, "eval_every": 2000}, **options)
        return agent

    with pytest.raises(KeyboardInterrupt):
        fit(callbacks=[Interrupt(1500)])
    agent = fit()
    assert "native" in run_of(agent).learner.summary and "beats" in agent.history.verdict
    assert agent.evaluate(20, actors=0, verbose=0).mean == 1
    agent.save("agent.h5")
    for each in (agent, krp.load("agent.h5"), krp.load("run/best.keras")):
        policy = each.policy()
        assert play(policy, policy.reset) == 1
    assert play(lambda observation: agent.policy()(observation), lambda: None) < 0.8
    with pytest.raises(ValueError, match=r"has a memory.*agent\.policy\(\)"):
        agent.predict(Cue().reset()[0])

    litert, onnx = map(pytest.importorskip, ("ai_edge_litert.interpreter", "onnxruntime"))
    for path in ("agent.tflite", "agent.onnx", "exported"):
        agent.export(path)
    model, saved = keras.models.load_model("run/best.keras"), tf.saved_model.load("exported")
    lite = litert.Interpreter("agent.tflite").get_signature_runner()
    session, name = onnx.InferenceSession("agent.onnx"), run_of(agent).algorithm.output_name
    runtimes = [
        lambda x: model([{"state": x["state"], "time": x["time"]}, x["recurrent_state"]]),
        lambda x: saved.serve(*x.values()),
        lambda x: [lite(**x)[output] for output in (name, "next_state")],
        lambda x: session.run([name, "next_state"], x),
    ]
    state = np.zeros((1, run_of(agent).algorithm.state_size), np.float32)
    for run in runtimes:

        def act(observation, run=run):
            inputs = {key: np.float32([value]) for key, value in observation.items()}
            outputs, state[...] = run(inputs | {"recurrent_state": state.copy()})
            return np.argmax(outputs)

        assert play(act, lambda: state.fill(0)) == 1


def test_a_policy_keeps_a_state_for_each_row_of_a_batch():
    agent = krp.PPO("Pendulum-v1", recurrent="gru", **SMALL)
    policy, observations = agent.policy(), np.float32([[1, 0, 3], [1, 0, 3]])
    first, second = policy(observations), policy(observations)
    policy.reset(np.array([True, False]))
    third = policy(observations)
    assert first.shape == (2, 1) and third[0] == first[0] != second[0] != third[1]
    with pytest.raises(ValueError, match=r"remembers 2 episodes.*`reset\(\)`"):
        policy(observations[0])


def test_replicas_learn_from_sequences_as_the_native_learner_does(pretend_gpus):
    settings = SMALL | {"recurrent": "lstm", "optimizer": "sgd", "learning_rate": 0.01}
    source = krp.D3QN(Cue, **settings)
    source.fit(200, **SYNC)
    sample, native = run_of(source).buffer.sample(3, 64), learner_of(krp.D3QN(Cue, **settings))
    pretend_gpus(2)
    mirrored = learner_of(krp.D3QN(Cue, devices="all", **settings))
    assert mirrored.replicas == 2 and not mirrored.notices
    ours, theirs = (run_block(learner, sample) for learner in (native, mirrored))
    np.testing.assert_allclose(ours.outputs["td_error"], theirs.outputs["td_error"], atol=1e-4)
    np.testing.assert_allclose(ours.weights, theirs.weights, atol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        (krp.D3QN, {"batch_size": 100}, "whole sequences of 64.*Try 128"),
        (krp.D3QN, {"burn_in": 64}, "leaves nothing of a sequence"),
        (krp.D3QN, {"prioritized": True}, "Leave out `prioritized`"),
        (krp.D3QN, {"model": keras.Sequential}, "cannot go with your own `model`"),
        (krp.PPO, {"rollout_steps": 32}, "does not fit a round of 32. Lower `sequence_length`"),
        (krp.PPO, {"recurrent": True}, "'lstm' or 'gru'"),
        (krp.SAC, {}, "That is for D3QN and PPO"),
    ],
)
def test_bad_settings_name_the_fix(algorithm, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        algorithm(Cue, **{"recurrent": "gru"} | settings)
