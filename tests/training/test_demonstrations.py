"""`fit(demonstrations=...)`, in this process."""

import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import toy_envs
from helpers import SYNC, small_agent
from toy_envs import hit_the_mark, name_the_cue

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.envs.source import EnvSource
from keras_rl_parallel.replay.recordings import episodes_in
from keras_rl_parallel.replay.storage import Storage
from keras_rl_parallel.training.recorded_data import read_recordings

TINY = {"hidden": (16,), "batch_size": 32, "learning_rate": 5e-3, "seed": 0}
MEMORY = {"recurrent": "gru", "recurrent_units": 8, "sequence_length": 4}
SEEN = np.float32([[0, 1], [1, 1], [2, 1], [3, 1], [4, 1]])


def score(agent):
    return agent.evaluate(10, actors=0, seed=0, verbose=0).mean


def recorded_steps(agent):
    return sum(each.rows["has_step"].sum() for each in run_of(agent).demonstrations.recordings)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        (krp.D3QN, toy_envs.Recall, {}),
        (krp.PPO, toy_envs.Recall, {}),
        pytest.param(krp.D3QN, toy_envs.Recall, MEMORY, marks=pytest.mark.slow),
        pytest.param(krp.PPO, toy_envs.Recall, MEMORY, marks=pytest.mark.slow),
        (krp.SAC, toy_envs.Aim, {}),
        pytest.param(krp.TD3, toy_envs.Aim, {}, marks=pytest.mark.slow),
        pytest.param(krp.DDPG, toy_envs.Aim, {"learner": "tensorflow"}, marks=pytest.mark.slow),
        pytest.param(krp.PPO, toy_envs.Aim, {}, marks=pytest.mark.slow),
    ],
)
def test_policy_plays_like_its_teacher_before_its_first_step(algorithm, env, settings):
    teacher, least = (hit_the_mark, -0.2) if env is toy_envs.Aim else (name_the_cue, 6)
    agent = algorithm(env, **TINY | settings)
    history = agent.fit(
        30, demonstrations=teacher, demonstration_episodes=20, **SYNC | {"eval_every": 30}
    )
    assert history.evaluations[0]["step"] == 0 and history.evaluations[0]["mean"] >= least
    assert history.steps == sum(history.history["episode_length"]) == 30
    assert score(agent) >= least


def test_agent_ends_up_better_than_a_teacher_that_is_wrong_on_one_cue():
    agent = krp.D3QN(toy_envs.Recall, gamma=0.3, **TINY)
    history = agent.fit(
        20_000,
        demonstrations=lambda observation: min(4, name_the_cue(observation)),
        **SYNC | {"eval_every": 20_000, "envs_per_actor": 8},
    )
    assert [logs["mean"] for logs in history.evaluations] == [5, 6]


def test_demonstrations_outlast_the_replay_and_keep_a_quarter_of_each_batch():
    agent = small_agent(toy_envs.Recall, buffer_size=200)
    agent.fit(1000, demonstrations=name_the_cue, demonstration_episodes=5, **SYNC)
    sample = run_of(agent).demonstrations.sample_with_replay(50, 16, 0, 1000, 1000)
    is_theirs, steps = sample.rows < 0, sample.transitions
    assert is_theirs.sum(axis=1).tolist() == [4] * 50
    cues = steps.observation.argmax(axis=2)
    assert (cues == steps.action)[is_theirs].all() and (cues != steps.action).any()
    assert (cues == steps.extras["advice"]).all()  # Also where the agent has done otherwise.


def test_resumed_run_has_them_from_its_checkpoint_and_takes_none_twice():
    def train(steps, **given):
        agent = small_agent()
        agent.fit(steps, **SYNC | {"run_dir": "run", "resume": True} | given)
        return agent

    teaching = {"demonstrations": name_the_cue, "demonstration_episodes": 4}
    first = train(50, **teaching)
    held = recorded_steps(first)
    again = train(100, **teaching)
    assert recorded_steps(again) == held >= 20
    assert again.history.updates == first.history.updates + 25
    assert recorded_steps(train(150)) == recorded_steps(krp.load("run")) == held
    (file,) = Path("run/checkpoints").glob("demonstrations-*")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.warns(UserWarning, match="Stored demonstrations are damaged"):
        assert recorded_steps(train(200, **teaching)) >= 20


def test_interrupted_recording_is_kept_and_completed():
    class Counts(toy_envs.Match):
        calls = 0

        def step(self, action):
            Counts.calls += 1
            if Counts.calls == 62:
                raise KeyboardInterrupt
            return super().step(action)

    options = SYNC | {"run_dir": "run", "resume": True, "demonstration_episodes": 20}
    with pytest.raises(KeyboardInterrupt):
        small_agent(Counts).fit(10, demonstrations=name_the_cue, **options)
    (agent := small_agent(Counts)).fit(10, demonstrations=name_the_cue, **options)
    assert 100 <= recorded_steps(agent) <= 125 and Counts.calls < 150


def test_trained_agent_takes_demonstrations_later_and_an_earlier_run_teaches_a_new_one():
    agent = small_agent(toy_envs.Recall, warmup_steps="auto")
    agent.fit(30, **SYNC | {"run_dir": "first"})
    assert score(agent) < 5
    agent.fit(120, demonstrations=name_the_cue, **SYNC | {"run_dir": "first"})
    assert score(agent) == 6
    (pupil := krp.PPO(toy_envs.Recall, **TINY)).fit(1, demonstrations="first", **SYNC)
    assert score(pupil) == 6
    with pytest.raises(ValueError, match=r"Expected the run in .*first to have"):
        small_agent().fit(1, demonstrations="first", **SYNC)


def test_only_the_better_episodes_of_an_earlier_run_are_imitated():
    small_agent(warmup_steps=400).fit(400, **SYNC | {"run_dir": "random"})
    (recording,) = read_recordings("random", EnvSource.of(toy_envs.Match).inspect())
    episodes, is_imitated = episodes_in(recording.rows), recording.rows["imitated"]
    assert is_imitated.sum() == 100
    returns = (episodes.returns[episodes.is_first & mark] for mark in (is_imitated, ~is_imitated))
    assert next(returns).min() >= next(returns).max()


def transitions(given, env=toy_envs.Toy):
    """Each step's observation, action, reward and next observation, or None after an end."""
    inspected = EnvSource.of(env).inspect()
    (recording,) = read_recordings(given, inspected)
    storage = Storage(inspected.spaces, len(recording), n_step=1, gamma=1)
    storage.import_rows(0, len(recording), [recording.rows])
    steps = storage.gather(np.flatnonzero(storage.has_step))
    following = np.where(steps.discount > 0, steps.next_observation[:, 0], None)
    return [*zip(steps.observation[:, 0], steps.action, steps.reward, following, strict=True)]


def arrays(**changes):
    """An episode of two steps that terminates, and a step of another."""
    usual = {"observations": SEEN[[0, 1, 3]], "actions": [1, 0, 1], "rewards": [5, 6, 7]}
    usual |= {"next_observations": SEEN[[1, 2, 4]], "terminations": [False, True, False]}
    return {name: it for name, it in (usual | changes).items() if it is not None}


EXPECTED = [(0, 1, 5, 1), (1, 0, 6, None), (3, 1, 7, 4)]


@pytest.mark.parametrize(
    "given",
    [
        arrays(),
        arrays(terminations=None, dones=np.float32([[0], [1], [0]]), infos=[{}] * 3),
        arrays(terminations=None, done=[0, 1, 1], timeouts=[0, 0, 1]),
        arrays(
            observations=None, obs=SEEN[[0, 1, 3]].tolist(), actions=np.float64([[1], [0], [1]])
        ),
        arrays(observations=SEEN, next_observations=None),
        [
            {"states": SEEN[:3], "actions": [1, 0], "rewards": [5, 6], "terminated": [0, 1]},
            {"states": SEEN[3:], "actions": [1], "rewards": [7], "truncated": [1]},
        ],
    ],
)
def test_usual_layouts_of_arrays_read_alike(given):
    assert transitions(given) == EXPECTED


def test_ends_are_found_without_flags_and_a_step_that_leads_nowhere_is_left_out():
    assert transitions(arrays(terminations=None)) == [(0, 1, 5, 1), (1, 0, 6, 2), (3, 1, 7, 4)]
    assert transitions(arrays(next_observations=None)) == EXPECTED[:2]
    limited = lambda: gymnasium.wrappers.TimeLimit(toy_envs.Toy(), 2)  # noqa: E731
    assert transitions(arrays(terminations=None, dones=[0, 1, 0]), limited)[1] == (1, 0, 6, 2)


def test_file_of_arrays_is_read_and_one_of_pickles_is_not():
    np.savez_compressed("steps.npz", **arrays())
    assert transitions(Path("steps.npz")) == EXPECTED
    np.savez("objects.npz", **arrays(actions=np.array([{}, {}, {}])))
    with pytest.raises(ValueError, match=r"Cannot read .*objects.npz.*arrays of numbers"):
        transitions("objects.npz")


@pytest.mark.filterwarnings("ignore")
def test_minari_dataset_is_read_as_an_object_by_its_id_and_from_its_folder(monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("sets").absolute()))
    episode = minari.data_collector.EpisodeBuffer(
        observations=SEEN[:3],
        actions=[1, 0],
        rewards=[5, 6],
        terminations=[False, True],
        truncations=[False, False],
    )
    spaces = {name: getattr(toy_envs.Toy, name) for name in ("observation_space", "action_space")}
    dataset = minari.create_dataset_from_buffers("toy/own-v0", [episode], **spaces)
    for given in (dataset, "toy/own-v0", "sets/toy/own-v0"):
        assert transitions(given) == EXPECTED[:2]
    with pytest.raises(ValueError, match="minari download toy/other-v0"):
        transitions("toy/other-v0")


def test_dict_observations_come_as_columns_and_reach_a_controller_as_the_env_gives_them():
    class Parts(toy_envs.Match):
        observation_space = gymnasium.spaces.Dict(
            cue=gymnasium.spaces.Discrete(2, start=5), noise=gymnasium.spaces.Box(0, 1, (2,))
        )

        def observe(self):
            return {"noise": super().observe() * 0, "cue": 5 + self.cue}

    assert (
        krp.evaluate(lambda seen: {5: 0, 6: 1}[seen["cue"]], Parts, actors=0, verbose=0).mean == 5
    )
    columns = {"obs/cue": [5, 6], "obs/noise": np.zeros((2, 2)), "dones": [1, 1]}
    agent = small_agent(Parts)
    agent.fit(1, demonstrations=columns | {"actions": [0, 1], "rewards": [1, 1]}, **SYNC)
    assert score(agent) == 5


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (arrays(actions=[1, 0, 2]), r"row 2 of `actions` is 2, but an action of Discrete\(2\)"),
        (arrays(rewards=[5, np.nan, 7]), "row 1 of `rewards` is nan, but a finite number"),
        (arrays(rewards=[5, 6]), "expected `rewards` to have 3 rows like `actions`. It has 2"),
        (arrays(rewards=None), "has no `rewards`. It has: observations, actions"),
        (arrays(observations=np.zeros((3, 4))), r"row 0 of `observations` has shape \(4,\), but"),
        (arrays(next_observations=[[0, 0], [0, np.inf], [0, 0]]), "row 1 of `next_observations`"),
        (arrays(terminations=[0, 0.5, 0]), "row 1 of `terminations` is 0.5, but True or False"),
        (arrays(obs=SEEN[:3]), "has `observations` twice"),
        ([arrays(), arrays(actions=["up", 0, 1])], "episode 1: row 0 of `actions` is 'up'"),
        (arrays(actions=[], rewards=[]), "no step"),
        ("missing.npz", "Cannot read `demonstrations` from missing.npz"),
        (3, "Expected `demonstrations` to be a function"),
        (toy_envs.Toy, "Expected a controller"),
    ],
)
def test_data_that_does_not_fit_is_refused_before_anything_is_written(given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        krp.D3QN(toy_envs.Toy).fit(10, demonstrations=given)
    assert not Path("runs").exists()


def test_controller_that_fails_or_cannot_be_copied_is_named():
    with pytest.raises(
        krp.EnvError, match=r"(?s)controller returned 7, which is no action of Discrete"
    ):
        small_agent().fit(10, demonstrations=lambda observation: 7, **SYNC)
    lock = threading.Lock()
    with pytest.raises(ValueError, match=r"controller cannot be copied.*`actors=0`"):
        small_agent().fit(10, demonstrations=lambda observation: lock.locked())
