import dataclasses
import itertools

import numpy as np
import pytest
from helpers import spaces_of

from keras_rl_parallel.replay.buffers import PrioritizedReplayBuffer, ReplayBuffer
from keras_rl_parallel.replay.chunk import CUT, OPEN, TERMINATED, Chunk
from keras_rl_parallel.replay.storage import Storage
from keras_rl_parallel.replay.sum_tree import SumTree
from keras_rl_parallel.replay.update_schedule import UpdateSchedule

NUMBER = spaces_of((), "int64")


def chunk_of(*segments):
    """Each segment: (stream, continues, observations with the final one, rewards, ending)."""
    streams, continues, observations, rewards, endings = zip(*segments, strict=True)
    acted_on = np.concatenate([seen[:-1] for seen in observations])
    return Chunk(
        observations=acted_on,
        actions=acted_on % 7,
        rewards=np.concatenate(rewards),
        lengths=np.array([len(earned) for earned in rewards]),
        endings=np.array(endings),
        final_observations=np.array([seen[-1] for seen in observations]),
        streams=np.array(streams),
        continues=np.array(continues),
    )


def contents(storage):
    """From each stored observation to its (action, return, discount, next observation)."""
    steps = storage.gather(np.flatnonzero(storage.has_step))
    found = {
        step[0]: step[1:] for step in zip(*(field.tolist() for field in steps[:5]), strict=True)
    }
    assert len(found) == len(steps.action), "a step is stored twice"
    return found


def test_n_step_returns_worked_by_hand():
    storage = Storage(NUMBER, 32, n_step=2, gamma=0.5)
    storage.add(
        chunk_of(
            (0, False, [1, 2, 3, 4], [1, 2, 4], CUT), (0, False, [10, 11, 12], [8, 16], TERMINATED)
        )
    )
    found = contents(storage)
    assert found[1] == (1, 1 + 0.5 * 2, 0.25, 3)
    assert found[2] == (2, 2 + 0.5 * 4, 0.25, 4)
    assert found[3] == (3, 4, 0.5, 4)  # The cut bootstraps from the true last observation.
    assert found[10][1:3] == (8 + 0.5 * 16, 0)
    assert found[11][1:3] == (16, 0)


def test_an_envs_own_discounts_multiply_gamma_and_survive_a_checkpoint():
    storage, copy = (Storage(NUMBER, 32, n_step=2, gamma=0.5) for _ in range(2))
    storage.add(chunk_of((0, False, [1, 2], [1], OPEN)))
    chunk = chunk_of((0, True, [2, 3, 4, 5], [2, 4, 8], CUT))
    storage.add(dataclasses.replace(chunk, discounts=np.float32([0.5, 0, 1])))
    copy.import_rows(0, storage.written, [storage.export_rows(np.arange(storage.written))])
    for found in map(contents, (storage, copy)):
        assert [found[step][1:3] for step in (1, 2, 3, 4)] == [(2, 0.125), (3, 0), (4, 0), (8, 0.5)]


def test_steps_sent_one_at_a_time_store_each_observation_once():
    storage = Storage(NUMBER, 32, n_step=3, gamma=0.5)
    for t in range(10):
        storage.add(chunk_of((0, t > 0, [t, t + 1], [1], OPEN)))
    assert storage.rows == 11
    assert contents(storage)[0] == (0, 1.75, 0.125, 3)


class NaiveTwin:
    """Keeps whole episodes in lists, and works each target out with a plain loop."""

    def __init__(self, rng):
        self.rng = rng
        self.names = itertools.count(1)
        self.open = {}
        self.place = {}

    def play(self, stream):
        segments = []
        while not segments or (segments[-1][-1] != OPEN and self.rng.random() < 0.5):
            if self.rng.random() < 0.05:
                self.open.pop(stream, None)  # As when evaluation borrows the env.
            continues = stream in self.open
            episode = self.open.pop(stream, None) or {"seen": [next(self.names)], "rewards": []}
            first = len(episode["rewards"])
            for _ in range(self.rng.integers(1, 5)):
                self.place[episode["seen"][-1]] = (episode, len(episode["rewards"]))
                episode["rewards"].append(float(self.rng.integers(-8, 9)))
                episode["seen"].append(next(self.names))
            episode["ending"] = self.rng.choice([OPEN, OPEN, OPEN, TERMINATED, CUT])
            if episode["ending"] == OPEN:
                self.open[stream] = episode
            seen, rewards = episode["seen"][first:], episode["rewards"][first:]
            segments.append((stream, continues, seen, rewards, episode["ending"]))
        return segments

    def expected(self, observation, n_step, gamma):
        episode, t = self.place[observation]
        rewards = episode["rewards"][t : t + n_step]
        total = sum(gamma**k * reward for k, reward in enumerate(rewards))
        if episode["ending"] == TERMINATED and t + len(rewards) == len(episode["rewards"]):
            return total, 0.0, None
        return total, gamma ** len(rewards), episode["seen"][t + len(rewards)]


@pytest.mark.parametrize("n_step", [1, 2, 5])
@pytest.mark.parametrize("capacity", [250, 100_000])
def test_storage_equals_a_naive_twin(n_step, capacity):
    rng = np.random.default_rng([n_step, capacity])
    storage, twin = Storage(NUMBER, capacity, n_step=n_step, gamma=0.5), NaiveTwin(rng)
    for turn in range(150):
        streams = [(0, 1), (2,), (3, 4, 5)][turn % 3]
        chunk = chunk_of(*(segment for stream in streams for segment in twin.play(stream)))
        storage.add(chunk)
        found = contents(storage)
        assert set(chunk.observations.tolist()) <= set(found)
        for observation, (action, total, discount, following) in found.items():
            actual = (total, discount, following if discount else None)
            assert actual == twin.expected(observation, n_step, 0.5)
            assert action == observation % 7
    assert len(found) == len(twin.place) if capacity > 250 else len(found) > 150


def test_slow_stream_goes_on_after_the_ring_has_overwritten_it():
    storage = Storage(NUMBER, 16, n_step=3, gamma=0.5)
    storage.add(chunk_of((0, False, [100, 101], [1], OPEN)))
    for t in range(0, 40, 4):
        storage.add(chunk_of((1, t > 0, list(range(t, t + 5)), [0] * 4, OPEN)))
    storage.add(chunk_of((0, True, [101, 102], [4], OPEN)))
    found = contents(storage)
    assert found.pop(101) == (101 % 7, 4, 0.5, 102)
    assert all(step[1:] == (0, 0.5 ** min(3, 40 - t), min(t + 3, 40)) for t, step in found.items())


def test_observations_keep_their_dtype():
    storage = Storage(spaces_of((), "uint8"), 8, n_step=1, gamma=1)
    storage.add(chunk_of((0, False, [200, 255], [1], CUT)))
    assert storage.gather(np.array([0])).next_observation.dtype == np.uint8


@pytest.mark.parametrize(("capacity", "top_width"), [(1, 4), (37, 4), (64, 1), (1000, 8192)])
def test_sum_tree_equals_a_cumulative_sum(capacity, top_width):
    rng = np.random.default_rng(capacity)
    tree, naive = SumTree(capacity, top_width), np.zeros(capacity)
    for _ in range(50):
        items = rng.integers(capacity, size=9)
        naive[items] = priorities = rng.integers(0, 4, size=9).astype(float)
        tree.set(items, priorities)
        if naive.any():
            fractions = rng.random(40)
            expected = np.searchsorted(np.cumsum(naive), fractions * naive.sum(), side="right")
            np.testing.assert_array_equal(tree.find(fractions), expected)
            assert naive[tree.find(np.array([0.0, 1.0]))].all()


def four_steps(replay):
    replay.add(chunk_of((0, False, [0, 1, 2, 3, 4], [0] * 4, CUT)))
    return replay


def shares(replay):
    drawn = replay.sample(100, 200).transitions.observation.ravel()
    return np.bincount(drawn, minlength=5) / len(drawn)


def prioritized(capacity=32):
    storage = Storage(NUMBER, capacity, n_step=1, gamma=1)
    return PrioritizedReplayBuffer(storage, np.random.default_rng(0), alpha=0.5, beta=0.5)


def test_uniform_sampling_is_even_and_skips_final_observations():
    storage = Storage(NUMBER, 32, n_step=1, gamma=1)
    replay = four_steps(ReplayBuffer(storage, np.random.default_rng(0)))
    np.testing.assert_allclose(shares(replay), [0.25] * 4 + [0], atol=0.015)


@pytest.mark.parametrize("is_prioritized", [False, True])
def test_recent_share_is_drawn_from_the_newest_fifth_of_a_ring_that_has_wrapped(is_prioritized):
    storage = Storage(NUMBER, 20_000, n_step=1, gamma=1)
    replay = (
        prioritized(20_000) if is_prioritized else ReplayBuffer(storage, np.random.default_rng(0))
    )
    replay.recent_share = 0.5
    for first in range(0, 22_000, 1000):
        replay.add(chunk_of((0, first > 0, np.arange(first, first + 1001), np.ones(1000), OPEN)))
    drawn = replay.sample(100, 200).transitions.observation
    assert drawn.shape == (100, 200) and drawn.max() < 22_000
    assert np.mean(drawn >= 18_000) == pytest.approx(0.5 + 0.5 / 5, abs=0.01)


def test_outcomes_are_standardized_single_steps_in_any_units():
    storage = Storage(NUMBER, 32, n_step=3, gamma=1)
    replay = ReplayBuffer(storage, np.random.default_rng(0))
    replay.gives_outcomes = True
    seen = 10**12 + np.array([0, 1, 4, 5, 8, 99])  # Float32 would lose these changes of 1 and 3.
    replay.add(chunk_of((0, False, seen, [5e6, 5e6, -5e6, -5e6, 7], TERMINATED)))
    sample = replay.sample(2, 50)
    extras, goes_on = sample.transitions.extras, sample.rows < 4
    np.testing.assert_array_equal(extras["has_outcome"], goes_on)
    expected = np.array([[1, -1], [1, 1], [-1, -1], [-1, 1]])
    np.testing.assert_allclose(extras["outcome"][goes_on], expected[sample.rows[goes_on]])


def test_action_stays_as_it_was_judged_until_an_update_judges_it_again():
    storage = Storage(NUMBER, 32, n_step=3, gamma=1)
    replay = ReplayBuffer(storage, np.random.default_rng(0), cuts_returns=True)
    replay.add(chunk_of((0, False, [0, 1, 2, 3, 4], [1] * 4, CUT)))
    for gap, longest in ((9.0, 1), (np.nan, 1), (0.0, 3)):
        ones = np.ones((sample := replay.sample(1, 99)).rows.shape)
        replay.take_feedback(sample, {"td_error": ones, "gap": gap * ones})
        assert replay.sample(1, 99).transitions.reward.max() == longest


def test_priorities_set_shares_and_importance_weights():
    replay = four_steps(prioritized())
    sample = replay.sample(1, 4)
    replay.update_priorities(sample, np.array([1, -1, 4, 16.0])[sample.rows])
    # Priorities are the errors' square roots: 1, 1, 2 and 4, out of 8.
    np.testing.assert_allclose(shares(replay), [1 / 8, 1 / 8, 2 / 8, 4 / 8, 0], atol=0.005)
    sample = replay.sample(3, 8)
    np.testing.assert_allclose(sample.weights, np.array([1, 1, 0.5**0.5, 0.5])[sample.rows], 1e-5)


def test_new_steps_get_the_top_priority_and_late_errors_leave_them_alone():
    replay = four_steps(prioritized(capacity=6))
    sample = replay.sample(1, 4)
    replay.update_priorities(sample, np.full((1, 4), 9.0))
    replay.add(chunk_of((0, False, [10, 11, 12], [0, 0], TERMINATED)))  # 11 overwrites 0.
    replay.update_priorities(sample, np.ones((1, 4)))
    drawn = replay.sample(100, 90).transitions.observation
    counts = dict(zip(*np.unique(drawn, return_counts=True), strict=True))
    assert counts == pytest.approx({1: 1000, 2: 1000, 3: 1000, 10: 3000, 11: 3000}, rel=0.02)


@pytest.mark.parametrize("ratio", [0.01, 0.3, 1, 7])
def test_schedule_holds_both_sides_and_never_stops_both(ratio):
    rng = np.random.default_rng(0)
    schedule = UpdateSchedule(ratio, warmup_steps=50)
    for _ in range(5000):
        may_step = schedule.allows_steps(in_flight=0, slack=1)
        assert may_step or schedule.updates_due > 0
        if may_step and (not schedule.updates_due or rng.random() < 0.9):
            schedule.steps += 1
        else:
            schedule.updates += 1
        assert 0 <= schedule.updates_due <= 2 * ratio + 2
    assert schedule.updates + schedule.updates_due == int((schedule.steps - 50) * ratio + 1e-9) > 0
