"""A `PyEnvironment` of TF-Agents as a Gymnasium env."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from keras_rl_parallel.envs.spaces import is_a

# An integer observation with more values than this is taken for a quantity, not for a category.
_MOST_CATEGORIES = 1024


def adapted(env: Any) -> Any:
    """The env itself, unless it is one of TF-Agents'."""
    if is_a(env, "TFEnvironment") or (is_a(env, "PyEnvironment") and env.batched):
        raise ValueError(
            f"Expected a single `PyEnvironment`. Received a {type(env).__name__}. Pass what makes "
            "one copy, with no `TFPyEnvironment` or batch around it; `actors` says how many run."
        )
    return FromPyEnvironment(env) if is_a(env, "PyEnvironment") else env


class TimeLimit:
    """TF-Agents' wrapper of this name, with the attribute that Gym's has."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    @property
    def _max_episode_steps(self) -> int:
        return self._wrapper._duration

    @_max_episode_steps.setter
    def _max_episode_steps(self, steps: int) -> None:
        self._wrapper._duration = steps


class FromPyEnvironment(gymnasium.Env[Any, Any]):
    """A last step with a discount of 0 terminates; any other is a truncation, and bootstraps.

    Attributes:
        discount: The latest step's, which multiplies the agent's `gamma`.
    """

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.discount = 1.0
        self._action_spec = inner.action_spec()
        self.observation_space = _space_of(inner.observation_spec(), is_action=False)
        self.action_space = _space_of(self._action_spec, is_action=True)
        layers = [inner]
        while is_a(wrapped := vars(layers[-1]).get("_env"), "PyEnvironment"):
            layers.append(wrapped)
        self.time_limits = [TimeLimit(layer) for layer in layers if is_a(layer, "TimeLimit")]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._optional("seed", seed)
        return self.inner.reset().observation, {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        spec = self._action_spec
        step = self.inner.step(np.asarray(action, spec.dtype).reshape(spec.shape))
        self.discount, is_last = np.asarray(step.discount, float).item(), bool(step.is_last())
        if not 0 <= self.discount <= 1:
            raise ValueError(f"Expected a discount from 0 to 1. Received: {self.discount}")
        terminated = is_last and not self.discount
        info = self._optional("get_info") if is_last else None
        info = dict(info) if isinstance(info, Mapping) else {}
        return step.observation, step.reward, terminated, is_last and not terminated, info

    def render(self) -> Any:
        return self.inner.render(mode="rgb_array")

    def close(self) -> None:
        self.inner.close()

    def _optional(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self.inner, method)(*arguments)
        except (NotImplementedError, AttributeError):
            return None


def _space_of(spec: Any, *, is_action: bool) -> gymnasium.Space[Any]:
    spaces = gymnasium.spaces
    if isinstance(spec, Mapping):
        return spaces.Dict({k: _space_of(part, is_action=is_action) for k, part in spec.items()})
    if isinstance(spec, tuple | list):
        return spaces.Tuple([_space_of(part, is_action=is_action) for part in spec])
    dtype, shape = np.dtype(spec.dtype), tuple(spec.shape)
    if dtype.kind not in "biuf":
        raise ValueError(f"Expected the env's specs to be of numbers. Received: {spec!r:.200}")
    widest = {"b": (0, 1), "f": (-np.inf, np.inf)}.get(dtype.kind)
    least, most = widest or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    low = np.broadcast_to(getattr(spec, "minimum", least), shape).astype(dtype)
    high = np.broadcast_to(getattr(spec, "maximum", most), shape).astype(dtype)
    counts = high.astype(float) - low.astype(float) + 1 if dtype.kind != "f" else None
    if counts is None or not (is_action or (not shape and counts <= _MOST_CATEGORIES)):
        return spaces.Box(np.asarray(low), np.asarray(high), shape, dtype.type)
    if dtype.kind != "b" and (high == most).any() and dtype.itemsize > 1:
        raise ValueError(f"Expected integer actions to have a `maximum`. Received: {spec!r:.200}")
    if shape:
        space: Any = spaces.MultiDiscrete(counts.astype(np.int64), start=low.astype(np.int64))
    else:
        space = spaces.Discrete(int(counts), start=int(low))
    space.dtype = dtype
    return space
