"""Uniform and prioritized sampling from one `Storage`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.replay.chunk import Chunk
from keras_rl_parallel.replay.outcomes import outcomes
from keras_rl_parallel.replay.scaling import ENV_UNITS, Scaling, Units
from keras_rl_parallel.replay.storage import Storage, Transitions
from keras_rl_parallel.replay.sum_tree import SumTree

_PRIORITY_FLOOR = 1e-6
_SHARE_OF_MEAN_ERROR = 0.1
# An action that is worse than the best by less than this, in mean TD errors, may be as good.
_TOLERATED_GAP = 0.5
_RECENT_PART, _FEWEST_RECENT_ROWS = 0.2, 2000


@dataclasses.dataclass(frozen=True)
class Sample:
    """A block of batches. Every array starts with [batches, batch_size]."""

    transitions: Transitions
    weights: Array
    rows: Array
    written: int  # The storage's count when this was drawn.
    noise: Array | None = None  # Standard normal, for algorithms that draw actions.
    statistics: Array | None = None  # For normalizing the observations.
    units: Units = ENV_UNITS  # Those of the rewards, and of the networks that learn from them.

    def part(self, batches: slice) -> Sample:
        """Some of its batches."""
        return self.mapped(lambda array: array[batches])

    def beside(self, other: Sample) -> Sample:
        """Each batch with the other's steps after its own. A field that one lacks is zeros."""

        def join(ours: Any, theirs: Any) -> Any:
            if isinstance(ours, Mapping):
                return {name: join(ours.get(name), theirs.get(name)) for name in {*ours, *theirs}}
            if isinstance(ours, list | tuple):
                return tuple(map(join, ours, theirs))
            if (known := theirs if ours is None else ours) is None:
                return None
            parts = (
                np.zeros(each.rows.shape + known.shape[2:], known.dtype) if field is None else field
                for each, field in ((self, ours), (other, theirs))
            )
            return np.concatenate([*parts], axis=1)

        ours, theirs = ((x.transitions, x.weights, x.rows, x.noise) for x in (self, other))
        steps, weights, rows, noise = join(ours, theirs)
        steps = Transitions(*steps)
        return dataclasses.replace(self, transitions=steps, weights=weights, rows=rows, noise=noise)

    def mapped(self, function: Callable[[Array], Array]) -> Sample:
        """With a function applied to each array that has a row for each step."""

        def apply(field: Any) -> Any:
            if isinstance(field, Mapping):
                return {name: apply(each) for name, each in field.items()}
            if isinstance(field, list | tuple):
                return tuple(map(apply, field))
            return None if field is None else function(field)

        steps = Transitions(*apply(self.transitions))
        weights, rows, noise = apply((self.weights, self.rows, self.noise))
        return dataclasses.replace(self, transitions=steps, weights=weights, rows=rows, noise=noise)


class ReplayBuffer:
    """Stores chunks of steps, and samples blocks of batches uniformly, in the learner's units.

    With `cuts_returns`, an n-step return stops before an action that the policy would not take.
    That is Watkins's rule, and keeps exploration and old mistakes out of the values. An action is
    judged anew whenever its own step is sampled, which costs the learner no further pass.

    Attributes:
        recent_share: The share of each batch that is drawn from the newest fifth of the steps.
        gives_outcomes: Whether samples have the targets of `predict_dynamics` among their extras.
    """

    recent_share = 0.0
    gives_outcomes = False

    def __init__(
        self,
        storage: Storage,
        rng: np.random.Generator,
        scaling: Scaling | None = None,
        *,
        cuts_returns: bool = False,
    ) -> None:
        self.storage = storage
        self.scaling = scaling or Scaling()
        self.rng = rng
        self._is_off_policy = np.zeros(storage.capacity, bool) if cuts_returns else None

    def add(self, chunk: Chunk) -> None:
        rows, bare_rows = self.storage.add(chunk)
        self._on_rows_written(rows, bare_rows)
        if self._is_off_policy is not None:
            self._is_off_policy[rows] = False
        self.scaling.add(chunk)

    def sample(self, batches: int, batch_size: int, noise_size: int = 0) -> Sample:
        """Noise is drawn here, so that it is in checkpoints and the same for any replicas."""
        recent = int(self.recent_share * batch_size)
        rows, weights = self._draw(batches, batch_size - recent)
        if recent:
            rows = np.hstack([rows, self._draw_recent(batches, recent)])
            weights = np.hstack([weights, np.ones((batches, recent), np.float32)])
        steps = self.storage.gather(rows, self._is_off_policy)
        if self.gives_outcomes:
            steps.extras.update(outcomes(self.storage, rows))
        return self._in_learners_units(steps, rows, weights, noise_size)

    def scalars(self) -> dict[str, float]:
        """What TensorBoard shows of it."""
        return {"replay/size": self.storage.steps}

    def take_feedback(self, sample: Sample, outputs: Mapping[str, Array]) -> None:
        """Take in what the update gave for each step of a sample, by name."""
        if "td_error" not in outputs:
            return
        self.update_priorities(sample, errors := outputs["td_error"])
        if self._is_off_policy is not None and "gap" in outputs:
            kept = self.storage.unchanged_since(sample.rows, sample.written)
            kept &= ~np.isnan(outputs["gap"])
            tolerance = _TOLERATED_GAP * np.abs(errors).mean()
            self._is_off_policy[sample.rows[kept]] = outputs["gap"][kept] > tolerance
        if "q" in outputs:
            self.scaling.add_targets(sample.units, outputs["q"], errors, sample.weights)

    def update_priorities(self, sample: Sample, errors: Array) -> None:
        """Take in the sample's TD errors, which uniform sampling has no use for."""

    def get_state(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """What sampling depends on beside the storage, as JSON and as arrays."""
        arrays = self.scaling.get_state()
        if self._is_off_policy is not None:
            arrays["is_off_policy"] = self._is_off_policy[self._rows_by_age()]
        return {"rng": self.rng.bit_generator.state}, arrays

    def set_state(self, values: dict[str, Any], arrays: dict[str, Array]) -> None:
        """Call after the storage has been restored."""
        self.rng.bit_generator.state = values["rng"]
        self.scaling.set_state(arrays)
        if self._is_off_policy is not None:
            rows = self._rows_by_age()
            stored = arrays.get("is_off_policy", np.zeros(len(rows), bool))
            self._is_off_policy[rows] = stored[len(stored) - len(rows) :]

    def _in_learners_units(
        self, steps: Transitions, rows: Array, weights: Array, noise_size: int = 0
    ) -> Sample:
        steps, statistics, units = self.scaling.apply(steps)
        noise = self.rng.standard_normal((*rows.shape, noise_size), np.float32)
        return Sample(steps, weights, rows, self.storage.written, noise, statistics, units)

    def _rows_by_age(self) -> Array:
        return np.arange(self.storage.oldest, self.storage.written) % self.storage.capacity

    def _on_rows_written(self, rows: Array, bare_rows: Array) -> None:
        """`bare_rows` are those that hold only an observation so far, and no step."""

    def _draw(self, batches: int, batch_size: int) -> tuple[Array, Array]:
        """Rows, and their importance weights."""
        rows = self.rng.integers(self.storage.rows, size=batches * batch_size)
        rows = self._with_steps(rows).reshape(batches, batch_size)
        return rows, np.ones(rows.shape, np.float32)

    def _draw_recent(self, batches: int, count: int) -> Array:
        storage = self.storage
        span = min(storage.rows, max(_FEWEST_RECENT_ROWS, int(_RECENT_PART * storage.rows)))
        serials = storage.written - 1 - self.rng.integers(span, size=batches * count)
        return self._with_steps(serials % storage.capacity).reshape(batches, count)

    def _with_steps(self, rows: Array) -> Array:
        """Replace each row that holds no step with any that does."""
        redraw = np.flatnonzero(~self.storage.has_step.take(rows))
        while len(redraw):
            rows[redraw] = self.rng.integers(self.storage.rows, size=len(redraw))
            redraw = redraw[~self.storage.has_step[rows[redraw]]]
        return rows


class PrioritizedReplayBuffer(ReplayBuffer):
    """Proportional prioritization (Schaul et al., 2016), with weights scaled within each batch.

    With `beta` at 1 the weights undo the priorities fully, so the expected gradient is that of
    uniform sampling. They then average 1, and a floor under the priorities keeps them bounded.
    """

    def __init__(
        self,
        storage: Storage,
        rng: np.random.Generator,
        scaling: Scaling | None = None,
        *,
        alpha: float,
        beta: float,
        cuts_returns: bool = False,
    ) -> None:
        super().__init__(storage, rng, scaling, cuts_returns=cuts_returns)
        self.tree = SumTree(storage.capacity)
        self._alpha = alpha
        self._beta = beta
        self._top_priority = 1.0

    def new_priority(self) -> float:
        """What a step starts with: the highest so far, so that it is soon sampled."""
        return self._top_priority

    def _on_rows_written(self, rows: Array, bare_rows: Array) -> None:
        changed = np.concatenate([rows, bare_rows])
        self.tree.set(changed, self.new_priority() * self.storage.has_step[changed])

    def _draw(self, batches: int, batch_size: int) -> tuple[Array, Array]:
        # Each batch takes one step from each of `batch_size` equal shares of the priority.
        strata = np.arange(batch_size)[:, None] + self.rng.random((batch_size, batches))
        rows = np.ascontiguousarray(self.tree.find(strata / batch_size).T)
        priorities = self.tree.priorities.take(rows).astype(np.float32)
        if self._beta == 1:
            weights = 1 / priorities
            return rows, weights / weights.mean(axis=1, keepdims=True)
        return rows, (priorities.min(axis=1, keepdims=True) / priorities) ** self._beta

    def update_priorities(self, sample: Sample, errors: Array) -> None:
        kept = self.storage.unchanged_since(sample.rows, sample.written)
        sizes = np.abs(errors)
        floor = _PRIORITY_FLOOR + (_SHARE_OF_MEAN_ERROR * sizes.mean() if self._beta == 1 else 0)
        priorities = (sizes[kept] + floor) ** self._alpha
        self.tree.set(sample.rows[kept], priorities)
        self._top_priority = float(priorities.max(initial=self._top_priority))

    def get_state(self) -> tuple[dict[str, Any], dict[str, Array]]:
        values, arrays = super().get_state()
        priorities = self.tree.priorities[self._rows_by_age()].astype(np.float32)
        return values | {"top_priority": self._top_priority}, arrays | {"priorities": priorities}

    def set_state(self, values: dict[str, Any], arrays: dict[str, Array]) -> None:
        super().set_state(values, arrays)
        self._top_priority = values.get("top_priority", 1.0)
        rows = self._rows_by_age()
        stored = arrays.get("priorities", np.ones(len(rows)))  # The run may have had none.
        self.tree = SumTree(self.storage.capacity)
        self.tree.set(rows, stored[len(stored) - len(rows) :] * self.storage.has_step[rows])
