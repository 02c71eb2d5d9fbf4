"""An actor's work, with no process and no TensorFlow."""

import random

import numpy as np
import pytest
import toy_envs
from gymnasium import spaces

from keras_rl_parallel.actors.messages import ActorSetup, EnvAssignment, EvaluationJob, Request
from keras_rl_parallel.actors.policies import EpsilonGreedy
from keras_rl_parallel.actors.programs import ActorModel, NumpyProgram
from keras_rl_parallel.actors.worker import Worker
from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.envs.source import EnvSource
from keras_rl_parallel.replay.chunk import CUT, OPEN, TERMINATED

# Q-values equal to the observation: the best policy for Match.
IDENTITY = ActorModel(NumpyProgram((), 0, 0), np.zeros(0))


def start(env, training=(0,), evaluation=(), **setup):
    source = EnvSource.of(env)
    worker = Worker(ActorSetup(source, source.inspect().spaces, **setup), "actor 0")
    list(worker.handle(EnvAssignment(training, evaluation, is_checked=True)))
    return worker


def request(worker, steps, epsilon=0.0, **more):
    return list(worker.handle(Request(steps, IDENTITY, EpsilonGreedy(epsilon), **more)))


def job(*seeds, cap=100):
    return (EvaluationJob(0, IDENTITY, EpsilonGreedy(), seeds, cap),)


def returns(results):
    return [episode.episode_return for result in results for episode in result.episodes]


def evaluated(results):
    return [episode for result in results for episode in result.evaluated]


def test_chunk_lists_each_envs_segments_in_turn():
    worker = start(lambda index: toy_envs.Toy(length=index + 2), training=(0, 7), reproducible=True)
    first, second = request(worker, 6)[0], request(worker, 2)[0].chunk
    chunk = first.chunk
    np.testing.assert_allclose(chunk.observations[:, 0] * 10, [0, 1, 0, 0, 1, 2])
    np.testing.assert_allclose(chunk.final_observations[:, 0] * 10, [2, 1, 3])
    assert chunk.lengths.tolist() == [2, 1, 3]
    assert chunk.endings.tolist() == [TERMINATED, OPEN, OPEN]
    assert chunk.streams.tolist() == [0, 0, 7]
    assert (chunk.continues.tolist(), second.continues.tolist()) == ([False] * 3, [True] * 2)
    assert [(episode.length, episode.end) for episode in first.episodes] == [(2, 3)]


def test_request_is_filled_exactly_when_it_does_not_divide_by_the_envs():
    results = request(start(toy_envs.Toy, training=(0, 1, 2), reproducible=True), 8)
    assert [(len(result.chunk), result.done) for result in results] == [(6, False), (2, True)]


def test_slow_steps_are_sent_before_the_request_is_filled():
    results = request(start(lambda: toy_envs.Sleepy(0.11)), 3)
    assert [len(result.chunk) for result in results] == [1, 1, 1]


def test_observations_are_copies_and_a_cut_keeps_the_true_last_one():
    class Reusing(toy_envs.Toy):
        array = np.zeros(2, np.float32)

        def observe(self):
            self.array[:] = self.t
            return self.array

    chunk = request(start(Reusing, max_episode_steps=3, reproducible=True), 4)[0].chunk
    assert chunk.observations[:, 0].tolist() == [0, 1, 2, 0]
    assert (chunk.endings[0], chunk.final_observations[0, 0]) == (CUT, 3)


def test_discrete_start_shifts_what_the_env_gets():
    got = set()

    class Shifted(toy_envs.Toy):
        observation_space = spaces.Box(0, 1, (3,))
        action_space = spaces.Discrete(3, start=-1)

        def observe(self):
            return np.zeros(3)

        def reward(self, action):
            got.add(action)
            return 0

    request(start(Shifted), 100, epsilon=1)
    assert got == {-1, 0, 1}


def test_epsilon_is_the_chance_of_a_uniform_action():
    q_values = np.tile([0.0, 0, 0, 1], (20_000, 1))
    actions = EpsilonGreedy(0.4).choose(q_values, np.random.default_rng(0), None, None)
    np.testing.assert_allclose(np.bincount(actions) / 20_000, [0.1, 0.1, 0.1, 0.7], atol=0.01)


def test_global_generators_differ_by_actor_and_start_but_repeat_and_spare_the_caller():
    before = random.getstate(), np.random.get_state()[1].tolist()
    played = [
        returns(request(start(toy_envs.GlobalDice, actor=actor, entropy=(0, step)), 5))[0]
        for actor, step in [(0, 0), (1, 0), (0, 500), (0, 0)]
    ]
    assert len(set(played[:3])) == 3 and played[3] == played[0]
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


@pytest.mark.parametrize("evaluation", [(), (1,)], ids=["shared env", "own env"])
def test_evaluation_is_greedy_and_repeats_on_its_seeds(evaluation):
    worker = start(toy_envs.Jittery, evaluation=evaluation)
    first, second = (
        evaluated(request(worker, 12, 1.0, evaluations=job(1, 2), finish_evaluations=True))
        for _ in range(2)
    )
    assert first == second and first[0].episode_return != first[1].episode_return
    assert [round(episode.episode_return) for episode in first] == [5, 5]


def test_evaluation_with_its_own_env_lets_training_go_on():
    worker = start(toy_envs.Endless, evaluation=(1,))
    results = request(worker, 10, evaluations=job(1, cap=25)) + request(worker, 10)
    assert sum(len(result.chunk) for result in results) == 20 and not evaluated(results)
    assert [(e.length, e.capped) for e in evaluated(request(worker, 10))] == [(25, True)]


def test_shared_env_is_evaluated_between_training_episodes():
    worker = start(toy_envs.Match, reproducible=True)
    request(worker, 2)
    results = request(worker, 8, evaluations=job(1))
    assert [len(r.chunk or ()) for r in results if r.chunk or r.evaluated] == [3, 0, 5]
    assert returns(results) == [5, 5] and len(evaluated(results)) == 1


def test_endless_training_episode_is_cut_for_a_waiting_evaluation():
    worker = start(toy_envs.Endless, reproducible=True)
    results = request(worker, 1) + request(worker, 10_000, evaluations=job(1)) + request(worker, 1)
    assert len(evaluated(results)) == 1 and not returns(results)
    assert not results[-1].chunk.continues.any()


@pytest.mark.parametrize(("limit", "finished"), [(15_000, 2), (None, 1)])
def test_long_training_episodes_get_to_end_though_evaluations_wait(limit, finished):
    worker = start(lambda: toy_envs.Toy(15_000), max_episode_steps=limit, reproducible=True)
    results = [result for _ in range(30) for result in request(worker, 1000, evaluations=job(1))]
    assert returns(results) == [15_000] * finished


def test_training_does_not_repeat_itself_after_each_evaluation():
    class OwnDice(toy_envs.Toy):
        def reward(self, action):
            return self.np_random.random()

    worker = start(OwnDice)
    played = [returns(request(worker, 5, evaluations=job(1)))[0] for _ in range(3)]
    assert len(set(played)) == 3


def test_steps_before_an_exception_are_sent_and_left_open():
    worker = start(lambda: toy_envs.Faulty(lambda env: 1 / 0, at=8), (0, 1), reproducible=True)
    results = worker.handle(Request(100, IDENTITY))
    result = next(results)
    assert result.chunk.lengths.tolist() == [5, 2, 5, 2] and len(result.episodes) == 2
    assert result.chunk.endings.tolist() == [TERMINATED, OPEN] * 2
    with pytest.raises(EnvError, match="ZeroDivisionError"):
        next(results)


def test_factory_that_returns_one_env_twice_is_refused():
    env = toy_envs.Toy()
    with pytest.raises(EnvError, match=r"same env twice.*envs_per_actor=1"):
        start(lambda: env, training=(0, 1))
