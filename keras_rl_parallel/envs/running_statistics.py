"""Wrappers that learn statistics as they go, which each copy of an env would learn for itself."""

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

from keras_rl_parallel.envs.object_graph import attributes_set_by, is_env, methods_reached

_PARTS_OF_STATISTICS = ("(^|_)(mean|mu)($|_)", "(^|_)(var|variance|std|m2)($|_)", "(^|_)(count|n)$")
_OF_A_LOG = re.compile("reward|return|episode|score|time")


def settle_observation_statistics(layers: list[Any], *, is_users_instance: bool) -> None:
    """Freeze Gymnasium's wrapper in the user's own instance, and refuse all others."""
    for layer in layers[:-1]:
        name = type(layer).__name__
        if hasattr(type(layer), "update_running_mean") and not layer.update_running_mean:
            continue
        if _scales_rewards(layer) or not _has_statistics(layer):
            continue
        if not (is_users_instance and hasattr(type(layer), "update_running_mean")):
            raise ValueError(
                f"The env's wrapper {name} keeps running statistics. Each copy of the env would "
                f"learn its own, and a saved model would fit none. Remove `{name}(...)`: the agent "
                "standardizes observations and rewards itself, and saves that in the model."
            )
        layer.update_running_mean = False
        warnings.warn(
            f"The statistics of the env's {name} are now frozen, so that all copies agree with it. "
            "The saved model fits this env object, and no newly made wrapper. Better, remove "
            f"`{name}(...)`: the agent standardizes observations itself.",
            stacklevel=1,
        )


def unscale_rewards(layers: list[Any]) -> list[Callable[[], None]]:
    """Let rewards pass any `NormalizeReward` as they are. Returns what undoes that."""
    undo: list[Callable[[], None]] = []
    for layer in filter(_scales_rewards, layers):
        layer.step = layer.env.step
        undo.append(functools.partial(delattr, layer, "step"))
    return undo


def _scales_rewards(layer: Any) -> bool:
    return any(base.__name__ == "NormalizeReward" for base in type(layer).__mro__)


def _has_statistics(layer: Any) -> bool:
    """Whether it or an attribute of it has a mean, a spread and a count, and updates that mean.

    Statistics of rewards or episodes are taken to be for a log.
    """
    for holder_name, holder in [("", layer), *getattr(layer, "__dict__", {}).items()]:
        if (holder_name and is_env(holder)) or not type(holder).__dictoffset__:
            continue
        names = [name for name in vars(holder) if not _OF_A_LOG.search(f"{holder_name} {name}")]
        means, *others = ([n for n in names if re.search(p, n)] for p in _PARTS_OF_STATISTICS)
        if means and all(others):
            methods = (name for name in dir(type(holder)) if not name.startswith("__"))
            if attributes_set_by(methods_reached(type(holder), methods)) & {*means}:
                return True
    return False
