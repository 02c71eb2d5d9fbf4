"""The settings that a sweep tries: checked, drawn, proposed, varied, and stored as JSON."""

from __future__ import annotations

import contextlib
import itertools
import math
import numbers
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

Stored = dict[str, Any]  # Settings as JSON, with a label in place of each object.

_DEFAULT_DRAWS = 16
_TRIES_PER_DRAW = 20
_FACTOR = 1.25
_SHIFT_OF_RANGE = 0.15


@contextlib.contextmanager
def quiet_optuna() -> Iterator[Any]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # In a notebook with no widgets.
        import optuna

    earlier = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield optuna
    finally:
        optuna.logging.set_verbosity(earlier)


class Space:
    """Each setting has a list of choices or a range, which is one of Optuna's distributions."""

    def __init__(self, given: Mapping[str, Any] | None) -> None:
        if not isinstance(given, Mapping | None):
            raise TypeError(
                "Expected `space` to be a dict from a setting to a list or an Optuna "
                f"distribution. Received: {given!r:.200}"
            )
        self.names = list(given or {})
        self._choices: dict[str, list[Any]] = {}
        self._ranges: dict[str, Any] = {}
        self._objects: dict[tuple[str, str], Any] = {}
        for name, values in (given or {}).items():
            self._add(name, getattr(values, "choices", values))

    def values_to_check(self, name: str) -> list[Any]:
        if name in self._ranges:
            ends = [self._ranges[name].low, self._ranges[name].high]
            # Its ends may be whole numbers by chance.
            is_float = isinstance(ends[0], float) and self._ranges[name].step is None
            return [*ends, ends[0] + (ends[1] - ends[0]) / math.pi] if is_float else ends
        return [self.value(name, choice) for choice in self._choices[name]]

    def count(self, names: Collection[str], trials: int | None) -> int:
        """The most settings that `draw` gives."""
        if self.has_range(names):
            return trials or _DEFAULT_DRAWS
        grid = math.prod(len(self._choices[name]) for name in names)
        return min(grid, trials or grid)

    def draw(self, names: list[str], trials: int | None, seed: int) -> list[Stored]:
        """The whole grid if that is asked for, or else different settings at random."""
        wanted = self.count(names, trials)
        if not self.has_range(names) and wanted == self.count(names, None):
            grid = itertools.product(*(self._choices[name] for name in names))
            return [dict(zip(names, values, strict=True)) for values in grid]
        drawn: dict[str, Stored] = {}
        with quiet_optuna() as optuna:
            study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed % 2**32))
            distributions = {name: self.distribution(name) for name in names}
            for _ in range(_TRIES_PER_DRAW * wanted):
                params = study.ask(distributions).params
                drawn[repr(params)] = {name: self._stored_of(name, params[name]) for name in names}
                if len(drawn) == wanted:
                    break
        return list(drawn.values())

    def has_range(self, names: Collection[str]) -> bool:
        return not self._ranges.keys().isdisjoint(names)

    def propose(self, results: list[tuple[Stored, float]], seed: int) -> Stored:
        """The settings that Optuna's TPE sampler would try next, given settings and scores."""
        distributions = {name: self.distribution(name) for name in results[0][0]}
        with quiet_optuna() as optuna:
            sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=seed % 2**32)
            study = optuna.create_study(sampler=sampler, direction="maximize")
            for settings, score in results:
                params = {name: as_param(value) for name, value in settings.items()}
                trial = {"params": params, "distributions": distributions, "value": score}
                study.add_trial(optuna.trial.create_trial(**trial))
            params = study.ask(distributions).params
        return {name: self._stored_of(name, params[name]) for name in distributions}

    def vary(self, settings: Stored, names: Iterable[str], rng: np.random.Generator) -> Stored:
        """Move some settings a little. At least one moves, unless none can."""
        moves = {name: self._neighbours(name, settings[name]) for name in names}
        movable = [name for name, near in moves.items() if near]
        sure = movable[rng.integers(len(movable))] if movable else None
        moved = [name for name in movable if name == sure or rng.random() < 0.5]
        return settings | {name: moves[name][rng.integers(len(moves[name]))] for name in moved}

    def distribution(self, name: str) -> Any:
        from optuna.distributions import CategoricalDistribution

        return self._ranges.get(name) or CategoricalDistribution(
            [as_param(choice) for choice in self._choices[name]]
        )

    def describe(self) -> dict[str, Any]:
        ranges = {name: repr(distribution) for name, distribution in self._ranges.items()}
        return {name: (self._choices | ranges)[name] for name in self.names}

    def store(self, name: str, value: Any) -> Any:
        value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple) and all(isinstance(v, numbers.Real) for v in value):
            return [self.store(name, item) for item in value]
        known = {label: it for (owner, label), it in self._objects.items() if owner == name}
        title = getattr(value, "__name__", type(value).__name__).strip("<>")
        labels = itertools.chain([f"<{title}>"], (f"<{title} {n}>" for n in itertools.count(2)))
        label = next(label for label in labels if known.get(label, value) is value)
        self._objects[name, label] = value
        return label

    def value(self, name: str, stored: Any) -> Any:
        if isinstance(stored, list):
            return tuple(stored)
        return self._objects.get((name, stored), stored)

    def values(self, settings: Stored) -> dict[str, Any]:
        """Without any object that only an earlier process had."""
        found = {name: self.value(name, stored) for name, stored in settings.items()}
        return {name: value for name, value in found.items() if not _is_label(value)}

    def _add(self, name: str, values: Any) -> None:
        if hasattr(values, "low") and hasattr(values, "to_internal_repr"):
            self._ranges[name] = values
            return
        if not isinstance(values, list | tuple | range | np.ndarray):
            raise TypeError(
                f"Expected `space[{name!r}]` to be a list or an Optuna distribution. "
                f"Received: {values!r:.200}. For one value, write [{values!r:.50}]."
            )
        if not len(values):
            raise ValueError(f"`space[{name!r}]` is empty. Give it at least one value.")
        stored = [self.store(name, value) for value in values]
        self._choices[name] = [v for place, v in enumerate(stored) if v not in stored[:place]]

    def _stored_of(self, name: str, param: Any) -> Any:
        if name in self._ranges:
            return param
        return next(choice for choice in self._choices[name] if as_param(choice) == param)

    def _neighbours(self, name: str, value: Any) -> list[Any]:
        if name in self._choices:
            choices = self._choices[name]
            if not all(isinstance(choice, int | float) for choice in choices):
                return [choice for choice in choices if choice != value]
            below, above = [c for c in choices if c < value], [c for c in choices if c > value]
            return [*sorted(below)[-1:], *sorted(above)[:1]]
        span = self._ranges[name]
        shift = _SHIFT_OF_RANGE * (span.high - span.low)
        near = [value / _FACTOR, value * _FACTOR] if span.log else [value - shift, value + shift]
        if span.step:
            places = (math.floor, math.ceil)
            near = [
                span.low + span.step * to_place((each - span.low) / span.step)
                for to_place, each in zip(places, near, strict=True)
            ]
        inside = [min(max(each, span.low), span.high) for each in near]
        return [each for each in inside if not math.isclose(each, value)]


def as_param(stored: Any) -> Any:
    """Optuna and TensorBoard take no lists."""
    return shown(stored) if isinstance(stored, list) else stored


def shown(stored: Any) -> str:
    if isinstance(stored, list):
        return f"({', '.join(map(shown, stored))})"
    return f"{stored:.4g}" if isinstance(stored, float) else str(stored)


def describe_settings(settings: Stored) -> str:
    return ", ".join(f"{name}={shown(value)}" for name, value in settings.items())


def _is_label(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("<") and value.endswith(">")
