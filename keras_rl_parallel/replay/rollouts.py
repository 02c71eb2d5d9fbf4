"""The steps of an on-policy round, and their advantages."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.replay.buffers import ReplayBuffer, Sample
from keras_rl_parallel.replay.scaling import Scaling
from keras_rl_parallel.replay.sequences import sequence_fields
from keras_rl_parallel.replay.storage import Storage

_LARGEST_IMPORTANCE = 2.0
_SPREAD_KEPT = 0.9  # From one round to the next.


def advantages(td_errors: Array, decays: Array) -> Array:
    """Generalized advantages (Schulman et al., 2016): a step's TD error, plus its decay times the
    next step's advantage. The decay is gamma * lambda, or 0 where the next is of another episode.
    """
    total, decays, span = td_errors.astype(np.float64), decays.astype(np.float64), 1
    while span < len(total) and decays.any():  # Each pass doubles the steps that are summed.
        total[:-span] += decays[:-span] * total[span:]
        decays[:-span] = decays[:-span] * decays[span:]
        span *= 2
    return total


class RolloutBuffer(ReplayBuffer):
    """Steps wait here for the next round, which samples each of them once in every epoch.

    Actors go on while a round is learned from, so a step may have been taken by older weights.
    Its advantage is then weighted by how much likelier its action has become, and the update stays
    near the round's own first policy (Hilton et al., 2022).
    """

    def __init__(
        self,
        storage: Storage,
        rng: np.random.Generator,
        scaling: Scaling,
        *,
        gae_lambda: float,
        epochs: int,
        sequence_length: int,
    ) -> None:
        super().__init__(storage, rng, scaling)
        self._gae_lambda, self._epochs, self._length = gae_lambda, epochs, sequence_length
        self._is_waiting = np.zeros(storage.capacity, bool)
        self._round: Sample | None = None  # With one axis of steps.
        self._batches = np.zeros((0, 0), np.int64)  # Those of the round that are still to come.
        self._spread = 0.0  # Of recent advantages, in the env's units.
        self._scalars: dict[str, float] = {}

    def begin_round(self, batch_size: int, predict: Callable[[Sample], Mapping[str, Array]]) -> int:
        """Take all waiting steps, and return the number of batches that they make.

        `predict` gives each step's "value", "next_value" and "log_probability" by today's weights.
        The last of those, and whatever else it gives, reach the update as extras.
        """
        rows, is_linked = self._in_episode_order(np.flatnonzero(self._is_waiting))
        if not (count := len(rows)):
            return 0
        self._is_waiting[:] = False
        places = np.arange(count + -count % batch_size) % count  # The last batch wraps around.
        whole = self._whole_round(rows[places], np.roll(is_linked, 1)[places], batch_size)
        predicted = {name: _by_step(each) for name, each in predict(whole).items()}
        whole = whole.mapped(_by_step)
        steps, values = whole.transitions, predicted.pop("value")
        errors = steps.reward + steps.discount * predicted.pop("next_value") - values
        gains = advantages(errors[:count], self._gae_lambda * steps.discount[:count] * is_linked)
        targets = values[:count] + gains
        drift = predicted["log_probability"] - steps.extras["log_probability"]
        importance = np.exp(np.minimum(drift, math.log(_LARGEST_IMPORTANCE)))
        standardized = (gains - gains.mean()) / self._spread_of(gains, whole.units.scale)
        extras = (
            steps.extras
            | predicted
            | {
                "advantage": (importance * standardized[places]).astype(np.float32),
                "target": targets[places].astype(np.float32),
            }
        )
        steps = steps._replace(extras=extras, next_masked=None)
        self._round = dataclasses.replace(whole, transitions=steps)
        self._batches = self._shuffled(count, batch_size)
        self._take_statistics(whole, targets, gains)
        return len(self._batches)

    def sample(self, batches: int, batch_size: int, noise_size: int = 0) -> Sample:
        assert self._round is not None and batches <= len(self._batches)
        places, self._batches = self._batches[:batches], self._batches[batches:]
        return self._round.mapped(lambda array: array.take(places, axis=0))

    def scalars(self) -> dict[str, float]:
        return self._scalars

    def get_state(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """A round that is under way is stored as waiting, and so begins again."""
        values, arrays = super().get_state()
        is_waiting = self._is_waiting.copy()
        if self._round and len(self._batches):
            rows = self._round.rows
            is_waiting[rows[self.storage.unchanged_since(rows, self._round.written)]] = True
        arrays["is_waiting"] = is_waiting[self._rows_by_age()]
        return values | {"spread": self._spread}, arrays

    def set_state(self, values: dict[str, Any], arrays: dict[str, Array]) -> None:
        super().set_state(values, arrays)
        rows, stored = self._rows_by_age(), arrays["is_waiting"]
        self._is_waiting[:], self._round, self._spread = False, None, values["spread"]
        self._is_waiting[rows] = stored[len(stored) - len(rows) :] & self.storage.has_step[rows]

    def _on_rows_written(self, rows: Array, bare_rows: Array) -> None:
        self._is_waiting[rows], self._is_waiting[bare_rows] = True, False

    def _in_episode_order(self, rows: Array) -> tuple[Array, Array]:
        """The rows with each episode's steps in turn, and whether the next row is the next step."""
        following = self.storage.following(rows)
        is_linked = (following >= 0) & self._is_waiting[following]
        last = np.where(is_linked, np.searchsorted(rows, following), np.arange(len(rows)))
        distance = is_linked.astype(np.int64)
        while is_linked[last].any():  # Each pass doubles how far the links reach.
            distance, last = distance + distance[last], last[last]
        order = np.lexsort((-distance, last))
        return rows[order], is_linked[order]

    def _whole_round(self, rows: Array, follows: Array, batch_size: int) -> Sample:
        rows = rows.reshape(-1, batch_size)
        steps = self.storage.gather(rows)
        if self._length > 1:
            keeps = follows & (np.arange(rows.size) % self._length > 0)
            steps.extras.update(sequence_fields(steps.extras["memory"], keeps.reshape(rows.shape)))
        return self._in_learners_units(steps, rows, np.ones(rows.shape, np.float32))

    def _shuffled(self, steps: int, batch_size: int) -> Array:
        """The places of all epochs' steps, [batches, batch_size]. Sequences stay whole."""
        sequences = math.ceil(steps / self._length)
        order = np.concatenate([self.rng.permutation(sequences) for _ in range(self._epochs)])
        places = (order[:, None] * self._length + np.arange(self._length)).ravel()
        return np.resize(places, (math.ceil(len(places) / batch_size), batch_size))

    def _spread_of(self, gains: Array, unit: float) -> float:
        """It falls only slowly, so that a round in which little is at stake changes little."""
        self._spread = max(float(gains.std()) * unit, _SPREAD_KEPT * self._spread)
        return self._spread / unit or 1.0

    def _take_statistics(self, whole: Sample, targets: Array, gains: Array) -> None:
        if variance := float(targets.var()):
            self._scalars = {"learner/explained_variance": 1 - float(gains.var()) / variance}
        if self.scaling.values and whole.units.scales_values:
            in_env_units, ones = whole.units.values(targets), np.ones(len(targets))
            self.scaling.values.add_targets(in_env_units, 0 * ones, ones, len(self._batches))


def _by_step(batches: Array) -> Array:
    return batches.reshape(batches.shape[0] * batches.shape[1], *batches.shape[2:])
