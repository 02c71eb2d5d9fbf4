"""Any env behind the old Gym API, with the user's own actions and observations left as they are."""

import os
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import gymnasium

from keras_rl_parallel.compat._common.env_api import takes_five_results
from keras_rl_parallel.envs import lookup
from keras_rl_parallel.envs.checked import (
    from_old_api,
    layers_of,
    own_limit,
    parameters_of,
    seed_generators_in,
    takes_seed,
    time_limits,
)
from keras_rl_parallel.envs.indices import IndexLease
from keras_rl_parallel.envs.object_graph import is_env
from keras_rl_parallel.envs.py_environment import adapted
from keras_rl_parallel.envs.source import EnvSource, build_env
from keras_rl_parallel.handwritten.parts import Opaque

# How an env was made, or the instance; what was assigned to it; and what else was changed.
Recipe = tuple[Any, dict[str, Any], dict[tuple[int, str], Any]]
_ADDED_BY_MAKE = {
    getattr(gymnasium.wrappers, name)
    for name in ("PassiveEnvChecker", "OrderEnforcing", "TimeLimit")
}


class OldApiEnv(Opaque):
    """`reset` gives the observation, and `step` four values. All else is the env's own.

    A loop that was written for Gymnasium gets Gymnasium's results instead.
    """

    _raw: Any
    _given: Any  # The same, or with wrappers that are passed by.
    _maker: Any  # What the env was made from, or None for the user's own instance.
    _assigned: dict[str, Any]
    # What the user has changed through the env's own members, by the depth of its layer.
    _changed: dict[tuple[int, str], Any]
    _before_access: list[dict[str, Any]] | None
    _seed: int | None
    _length: int
    _has_limit: bool
    _can_render: bool
    was_cut: bool  # Whether the last step ended the episode by a time limit.
    last_info: Any
    on_reset: Callable[[], None] | None

    def __init__(self, env: Any, index: int | None = None) -> None:
        """`env` is in any form that `krp.D3QN` takes."""
        target = EnvSource.of(env).target
        found = lookup.find(target) if isinstance(target, str) else target
        if index is None:
            lease = IndexLease()
            (index,) = lease.take(not is_env(target)) or (0,)
            weakref.finalize(self, lease.release)
        made = build_env(found, index)
        raw = adapted(made)
        if not is_env(raw):
            raise TypeError(f"Expected an env, with `reset` and `step`. Received: {raw!r:.200}")
        for layer in layers_of(raw):
            if type(layer).__module__ == "gym.wrappers.env_checker":  # It fails on NumPy 2.
                layer.checked_reset = layer.checked_step = layer.checked_render = True
        limit = getattr(found, "max_episode_steps", None) if made is not found else None
        *wrappers, inner = layers_of(given := raw)
        if (
            wrappers
            and {type(each) for each in wrappers} <= _ADDED_BY_MAKE
            and not takes_seed(inner)
        ):
            raw, limit = inner, own_limit(raw)  # Those wrappers would fail on the old API.
        vars(self).update(
            _raw=raw,
            _given=given,
            _maker=None if made is target else target,
            _assigned={},
            _changed={},
            _before_access=None,
            _seed=None,
            _length=0,
            _has_limit=limit is not None,
            _can_render=True,
            was_cut=False,
            last_info=None,
            on_reset=None,
            **{"_max_episode_steps": limit} if limit else {},
        )

    def reset(self, *arguments: Any, seed: int | None = None, **options: Any) -> Any:
        self._note_changes()
        if self.on_reset:
            self.on_reset()
        if seed is not None:
            self.seed(seed)
        options |= {} if self._seed is None else {"seed": self._seed}
        self._seed, self._length, self.was_cut = None, 0, False
        result = self._raw.reset(*arguments, **options)
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        if takes_five_results(sys._getframe(1)):
            return result if has_info else (result, {})
        return result[0] if has_info else result

    def step(self, *arguments: Any, **options: Any) -> tuple[Any, ...]:
        self._note_changes()
        result = self._raw.step(*arguments, **options)
        if len(result) not in (4, 5):
            return result  # An API of the user's own, which their loop expects.
        result = result if len(result) == 5 else from_old_api(*result)
        observation, reward, terminated, truncated, info = result
        self._length += 1
        limit = self._max_episode_steps if self._has_limit else None
        truncated = truncated or (limit is not None and self._length >= limit)
        self.was_cut, self.last_info = bool(truncated and not terminated), info
        if takes_five_results(sys._getframe(1)):
            return observation, reward, terminated, truncated, info
        if self.was_cut and isinstance(info, dict):
            info = info | {"TimeLimit.truncated": True}
        return observation, reward, bool(terminated or truncated), info

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Seed the next episode and those that follow."""
        if takes_seed(self._raw):
            self._seed = seed
        elif callable(getattr(self._raw, "seed", None)):
            self._raw.seed(seed)
        return [seed]

    def render(self, *arguments: Any, **options: Any) -> Any:
        raw, inner = self._raw, layers_of(self._raw)[-1]
        if not hasattr(raw, "render"):
            return None
        own = parameters_of(getattr(inner, "render", raw.render))
        mode = options.get("mode", arguments[0] if arguments else "human")
        if own or not isinstance(inner, gymnasium.Env) or inner.render_mode is not None:
            if "mode" not in own:
                options.pop("mode", None)
            return raw.render(*arguments if own else (), **options)
        # Gymnasium wants to be told when the env is made, and then draws at every step.
        if mode == "human" and not (self._can_render and _has_screen()):
            return None
        inner.render_mode = mode
        try:
            return inner.render()
        except (gymnasium.error.DependencyNotInstalled, NotImplementedError) as error:
            if mode != "human":
                raise
            self._can_render = False
            warnings.warn(f"The env is not shown: {error!r}", stacklevel=2)
            return None
        finally:
            inner.render_mode = None

    @property
    def original(self) -> Any:
        return self._raw

    def limit_episodes(self, steps: int) -> None:
        self._has_limit = True
        self._max_episode_steps = vars(self)["_max_episode_steps"] = steps

    def close(self) -> None:
        if hasattr(self._raw, "close"):
            self._raw.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_raw" not in vars(self):
            raise AttributeError(name)
        if not name.endswith("_space") and self._before_access is None and self.is_remade:
            self._before_access = [dict(_state_of(layer)) for layer in layers_of(self._raw)]
        if name == "env" and not hasattr(self._raw, "env"):
            return self._raw  # As in `env.env`, which reached through the old time limit.
        # Gymnasium's wrappers no longer pass attributes on.
        owner = next((layer for layer in layers_of(self._raw) if hasattr(layer, name)), self._raw)
        return getattr(owner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in OldApiEnv.__annotations__:
            self._assigned[name] = value
            limits = time_limits(self._raw) if name == "_max_episode_steps" else []
            for layer in limits or [self._raw]:
                setattr(layer, name, value)
        if name in vars(self):
            vars(self)[name] = value

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"on_reset": None}

    def __repr__(self) -> str:
        return f"<old Gym API around {self._raw!r}>"

    @property
    def is_remade(self) -> bool:
        """Whether an actor makes its own. A copy might share this one's port or session."""
        return self._maker is not None

    def recipe(self) -> Recipe:
        self._note_changes()
        return self._maker or self._given, self._assigned, self._changed

    @classmethod
    def remade(cls, recipe: Recipe, index: int, seed: int) -> "OldApiEnv":
        maker, assigned, changed = recipe
        env = cls(maker, index)
        for (depth, name), value in changed.items():
            setattr(layers_of(env._raw)[depth], name, value)
        for name, value in assigned.items():
            setattr(env, name, value)
        env.reseed(seed)
        return env

    def _note_changes(self) -> None:
        """Only those between the user's reaching into the env and its next step or reset."""
        if (before := self._before_access) is None:
            return
        self._before_access = None
        for depth, (layer, earlier) in enumerate(zip(layers_of(self._raw), before, strict=False)):
            for name, value in _state_of(layer).items():
                if name not in earlier or earlier[name] is not value:
                    self._changed[depth, name] = value

    def reseed(self, seed: int) -> None:
        """A copy would otherwise play the same episodes as the others."""
        self.seed(seed)
        seed_generators_in(self._raw, seed)
        for layer in layers_of(self._raw):
            for number, value in enumerate(_state_of(layer).values()):
                if not is_env(value) and callable(getattr(value, "seed", None)):
                    value.seed(seed + number)  # A space, or another kind of generator.


def as_old_api(env: Any) -> OldApiEnv:
    return env if isinstance(env, OldApiEnv) else OldApiEnv(env)


def _state_of(layer: Any) -> dict[str, Any]:
    return getattr(layer, "__dict__", {})


def _has_screen() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
