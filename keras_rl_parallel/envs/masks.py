"""Finds an action mask, in any of the places where envs give one."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from keras_rl_parallel.envs.actions import DiscreteActions
from keras_rl_parallel.envs.observations import NestedSpec
from keras_rl_parallel.envs.spaces import Spaces

MASK_KEYS = ("action_mask", "action_masks")


def mask_key_in_observation(spaces: Spaces) -> str | None:
    """As in RLlib and PettingZoo."""
    spec = spaces.observation
    if isinstance(spaces.action, DiscreteActions) and isinstance(spec, NestedSpec):
        return next((key for key in MASK_KEYS if key in spec.keys), None)
    return None


def mask_method(
    layers: list[Any], spaces: Spaces, *, is_batched: bool = False
) -> Callable[[], Any] | None:
    """`action_masks()`, as for Stable-Baselines3, which joins the masks of an action's elements."""
    actions = spaces.action
    if not isinstance(actions, DiscreteActions):
        return None
    for layer in layers:
        # Not `hasattr`, as a wrapper may pass that on, with a warning.
        has_own = "action_masks" in {*dir(type(layer)), *getattr(layer, "__dict__", ())}
        if has_own and _takes_nothing(method := layer.action_masks):
            return (
                functools.partial(_read, method, actions, is_batched) if actions.shape else method
            )
    return None


def _takes_nothing(method: Any) -> bool:
    try:
        inspect.signature(method).bind()
    except (TypeError, ValueError):
        return False
    return True


def _read(method: Callable[[], Any], actions: DiscreteActions, is_batched: bool) -> Any:
    given = method()
    return [by_element(row, actions) for row in given] if is_batched else by_element(given, actions)


def by_element(mask: Any, actions: Any) -> Any:
    """Splits the joined masks of an action's elements."""
    ends = np.cumsum(actions.counts)
    is_joined = not np.ndim(mask[0]) and len(mask) == ends[-1]
    return tuple(np.split(np.asarray(mask), ends[:-1])) if is_joined else mask


def mask_in(container: Any) -> tuple[str, Any]:
    """The key and the mask in an `info` or an observation, or else None for the mask."""
    if isinstance(container, Mapping):
        for key in MASK_KEYS:
            if container.get(key) is not None:
                return key, container[key]
    return "", None
