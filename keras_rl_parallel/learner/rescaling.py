"""How the learner's weights, which are in its own units, relate to those in the env's.

Outside the learner, weights are always in the env's units: they take raw observations and give
values as the env pays them.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.learner.parameters import NetworkParameters, Parameters
from keras_rl_parallel.networks.freshness import trained_layers
from keras_rl_parallel.replay.scaling import Units


@dataclasses.dataclass(frozen=True)
class _Part:
    """One network's state. Untrained layers take on new units, and the others keep what they do."""

    group: Parameters
    units: Units
    fresh_inputs: Array
    has_fresh_values: bool


@dataclasses.dataclass(frozen=True)
class Rescaling:
    """A linear map between the learner's flat weights and the same networks in the env's units."""

    parts: tuple[_Part, ...]
    features: int

    @classmethod
    def of(cls, groups: Sequence[Parameters], weights: Array) -> Rescaling:
        """For weights that are in the env's units."""
        networks = [group for group in groups if isinstance(group, NetworkParameters)]
        firsts = [first for network in networks for first in network.bound.first_layers]
        features = max((first.span.stop for first in firsts), default=0)
        fresh_inputs, fresh_heads = np.zeros(features, bool), []
        judged = set()  # Twins and targets go by the network that they were made from.
        for group, arrays in zip(groups, _by_group(groups, weights), strict=True):
            if isinstance(group, NetworkParameters) and id(bound := group.bound) not in judged:
                judged.add(id(bound))
                trained = (
                    trained_layers(bound, arrays)
                    if bound.first_layers or bound.value_head
                    else set()
                )
                for first in bound.first_layers:
                    fresh_inputs[first.span] = first.layer not in trained
                fresh_heads += (
                    [trained.isdisjoint(bound.value_head.layers)] if bound.value_head else []
                )
        parts = [
            _Part(group, _env_units(features), fresh_inputs, all(fresh_heads)) for group in groups
        ]
        return cls(tuple(parts), features)

    def to_env_units(self, weights: Array) -> Array:
        """Convert the learner's flat weights, in place."""
        for part, arrays in self._with_arrays(weights):
            part.group.rescale(arrays, part.units, _env_units(self.features))
        return weights

    def moved_to(self, units: Units, weights: Array) -> Rescaling:
        """Convert the learner's flat weights to new units, in place."""
        parts = []
        for part, arrays in self._with_arrays(weights):
            old, new, inputs = part.units, units, part.units.inputs
            assert inputs is not None
            if units.inputs is None:
                new = dataclasses.replace(units, inputs=_env_units(self.features).inputs)
            else:
                # A gain of 0 ignores a feature, which a trained layer may need.
                is_usable = part.fresh_inputs | (units.inputs[1] > 0)
                gains = np.where(is_usable, units.inputs[1], np.where(inputs[1], inputs[1], 1))
                new = dataclasses.replace(units, inputs=np.array([units.inputs[0], gains]))
                inputs = np.where(part.fresh_inputs, units.inputs, inputs)
            old = dataclasses.replace(new if part.has_fresh_values else old, inputs=inputs)
            part.group.rescale(arrays, old, new)
            is_still_fresh = part.has_fresh_values and not units.scales_values
            parts.append(dataclasses.replace(part, units=new, has_fresh_values=is_still_fresh))
        return dataclasses.replace(self, parts=tuple(parts))

    def unit_values(self) -> list[tuple[Any, Any]]:
        """The variables beside the weights that depend on the units, with their values."""
        return [pair for part in self.parts for pair in part.group.values_for(part.units)]

    def get_state(self) -> Array:
        """A row for each network."""
        rows: list[list[Any]] = [
            [p.units.shift, p.units.scale, p.has_fresh_values, p.fresh_inputs, p.units.inputs]
            for p in self.parts
        ]
        return np.array([np.concatenate(row, axis=None) for row in rows], np.float64)

    def with_state(self, state: Array) -> Rescaling:
        parts = []
        for part, row in zip(self.parts, state, strict=True):
            (shift, scale, is_fresh), rows = row[:3].tolist(), row[3:].reshape(3, self.features)
            units = Units(shift, scale, inputs=rows[1:])
            parts.append(_Part(part.group, units, rows[0] > 0, is_fresh > 0))
        return dataclasses.replace(self, parts=tuple(parts))

    def _with_arrays(self, weights: Array) -> Iterator[tuple[_Part, list[Array]]]:
        return zip(self.parts, _by_group([p.group for p in self.parts], weights), strict=True)


def _env_units(features: int) -> Units:
    return Units(inputs=np.array([np.zeros(features), np.ones(features)]))


def _by_group(groups: Sequence[Parameters], weights: Array) -> Iterator[list[Array]]:
    """Views of the flat weights, in the shapes of each group's variables."""
    starts = itertools.accumulate((group.size for group in groups), initial=0)
    return (group.views(weights[start:]) for group, start in zip(groups, starts, strict=False))
