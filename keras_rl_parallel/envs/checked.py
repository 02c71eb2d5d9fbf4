"""Calls a user's single env: it adapts the old Gym API and checks every result."""

import contextlib
import copy
import functools
import inspect
import itertools
import math
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import EnvError, users_traceback
from keras_rl_parallel.envs import changes, edits, masks
from keras_rl_parallel.envs.actions import DiscreteActions
from keras_rl_parallel.envs.object_graph import is_generator, module_of, walk
from keras_rl_parallel.envs.observations import NestedSpec
from keras_rl_parallel.envs.py_environment import FromPyEnvironment, adapted
from keras_rl_parallel.envs.running_statistics import unscale_rewards
from keras_rl_parallel.envs.spaces import Spaces

FLOAT32_MAX = float(np.finfo(np.float32).max)
_SHORT_VECTOR = 64
_FRAME_SKIPS = ("MaxAndSkipObservation", "AtariPreprocessing", "RepeatAction")
_NO_LIMIT = 1 << 62


class CheckedEnv:
    """Steps an env by actions as the replay holds them, and keeps the episode's totals.

    An observation may be the env's own array, which it may change: copy it before the next call.
    """

    def __init__(self, env: Any, *, limit: int | None, owned: bool, place: str) -> None:
        self.given = env
        self.recipe: Any = None  # What made it, from which the routes of changes start.
        self.changes: tuple[changes.Change, ...] = ()  # For the start of its next episode.
        self.edits = edits.EditLog()  # Those that it has not had are for then too.
        self.edited_until = 0
        self.seeds_generators = True  # At its next seeded reset.
        self._generators: list[tuple[Any, int]] = []  # Its own, each with a first draw.
        self.raw = env = adapted(env)
        self.spaces = Spaces.of(env, stacks_frames=_stacks_frames(env))
        self.masked: Array | None = None  # What the latest mask rules out.
        self.gives_discounts = isinstance(env, FromPyEnvironment)
        self.limit = limit or own_limit(env)
        self.episode_return = 0.0
        self.episode_length = 0
        self.info: Any = None  # Of the latest step.
        self._owned = owned
        self._place = place
        self._earlier_steps = 0
        self._resets = 0
        actions = self.spaces.action
        is_index = isinstance(actions, DiscreteActions) and (actions.shape, actions.starts) == (
            (),
            (0,),
        )
        self._to_env = None if is_index else actions.to_env
        spec = self.spaces.observation
        is_short = len(spec.shape) == 1 and spec.shape[0] <= _SHORT_VECTOR
        self._short_shape = spec.shape if is_short and not spec.leaves[0].counts else None
        self._dtype = np.dtype(spec.dtype)
        self._reset_takes_seed = takes_seed(env)
        self._mask_key = masks.mask_key_in_observation(self.spaces)
        self._mask_method = masks.mask_method(layers_of(self.given), self.spaces)
        self._has_own_mask = bool(self._mask_key or self._mask_method)
        self._undo = unscale_rewards(layers_of(env))
        for wrapper in time_limits(env) if limit else ():
            earlier = wrapper._max_episode_steps
            self._undo.append(functools.partial(setattr, wrapper, "_max_episode_steps", earlier))
            wrapper._max_episode_steps = limit if _counts_our_steps(wrapper, env) else _NO_LIMIT

    @property
    def calls(self) -> int:
        """Steps and resets begun."""
        return self._earlier_steps + self.episode_length + self._resets

    def reset(self, seed: int | None = None) -> Array:
        if seed is not None and self.seeds_generators and self._generators:
            # The first reset draws as the user's own env does, in case it lays out a fixed map.
            self.seeds_generators = False
            observation = self.reset(seed)
            has_drawn = any(_next_draw(generator) != draw for generator, draw in self._generators)
            for generator, draw in self._generators:
                seed_generator(generator, [seed % 2**32, draw])
            if not has_drawn:
                return observation
        self._resets += 1
        self._earlier_steps += self.episode_length
        self.episode_return, self.episode_length = 0.0, 0
        self.take_changes()
        return self._reset_env(seed)

    def _reset_env(self, seed: int | None) -> Array:
        try:
            if seed is not None and self._reset_takes_seed:
                result = self.raw.reset(seed=seed)
            else:
                if seed is not None and callable(getattr(self.raw, "seed", None)):
                    self.raw.seed(seed)
                result = self.raw.reset()
        except (Exception, SystemExit) as error:
            raise self._fault(f"`reset` raised:\n\n{users_traceback(error)}") from None
        has_info = isinstance(result, tuple) and len(result) == 2
        has_info = has_info and isinstance(result[1], dict | None) and not self._is_valid(result)
        result, info = result if has_info else (result, None)
        observation = self._checked(result, "reset")
        self._read_mask(result, info, is_last=False)
        return observation

    def adopt_generators(self, generators: Iterable[Any]) -> None:
        """Those that the env holds may start alike in all copies, so its first seed is mixed in."""
        self._generators = [(each, _next_draw(each)) for each in generators]

    def take_changes(self) -> None:
        pending, self.changes = self.changes, ()
        changes.apply(self.recipe, pending)
        for edit in self.edits.edits:
            if edit.number > self.edited_until:
                self._take_edit(edit)

    @property
    def has_changes(self) -> bool:
        latest = self.edits.edits[-1].number if self.edits.edits else 0
        return bool(self.changes) or latest > self.edited_until

    def call(self, edit: edits.Edit) -> tuple[list[Any], edits.Edit]:
        """Call a method now. Returns the results, and the edit with its effects on the task."""
        self.take_changes()
        before = changes.EnvSnapshot(self.given)
        results, after = self._take_edit(edit), changes.EnvSnapshot(self.given)
        routes = (r for r in after.differences_from(before) if not after.is_bookkeeping(r, before))
        return results, edit._replace(effects=tuple(edits.effect_at(self.given, r) for r in routes))

    def _take_edit(self, edit: edits.Edit) -> list[Any]:
        self.edited_until = edit.number
        if self.edits.is_on_users_instance(edit):
            return []
        if not self._owned:
            self.edits.on_users_instance = max(edit.number, self.edits.on_users_instance)
        try:
            return edits.apply(layers_of(self.given), edit)
        except Exception as error:
            doing = "calling" if edit.is_call else "setting"
            raise self._fault(
                f"{doing} `{edit.name}` raised:\n\n{users_traceback(error)}"
            ) from None

    def step(self, action: Any) -> tuple[Array, float, bool, bool, Any]:
        """Return the observation, the reward, terminated, truncated and the info."""
        # A fast env takes microseconds, so the usual result passes with no further call.
        self.episode_length = length = self.episode_length + 1
        try:
            result = self.raw.step(self._to_env(action) if self._to_env else action)
        except (Exception, SystemExit) as error:
            raise self._fault(f"`step` raised:\n\n{users_traceback(error)}") from None
        try:
            observation, reward, terminated, truncated, info = result
            is_usual = (
                (terminated is False and truncated is False)
                and (type(reward) is float and -FLOAT32_MAX <= reward <= FLOAT32_MAX)
                and (observation.dtype is self._dtype and observation.shape == self._short_shape)
                and abs(sum(observation.tolist())) <= FLOAT32_MAX
            )
        except (TypeError, ValueError, AttributeError):
            is_usual = False
        if not is_usual:
            observation, reward, terminated, truncated, info = self._checked_result(result)
        self.episode_return += reward
        self.info = info
        truncated = truncated or length == self.limit
        has_mask = isinstance(info, dict) and ("action_mask" in info or "action_masks" in info)
        if has_mask or self._has_own_mask or self.masked is not None:
            self._read_mask(result[0], info, is_last=terminated or truncated)
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        """Close an env that we made. The user's own instance stays open and as it was."""
        while self._undo:
            self._undo.pop()()
        if self._owned and hasattr(self.raw, "close"):
            try:
                self.raw.close()
            except Exception as error:
                raise self._fault(f"`close` raised:\n\n{users_traceback(error)}") from None

    def _is_valid(self, observation: Any) -> bool:
        """An old-style `reset` may return a Tuple observation whose second part is a Dict."""
        spec = self.spaces.observation
        if isinstance(spec, NestedSpec) and spec.kind != "Dict":
            with contextlib.suppress(ValueError):
                return spec.convert(observation) is not None
        return False

    def _read_mask(self, observation: Any, info: Any, *, is_last: bool) -> None:
        self.masked, actions = None, self.spaces.action
        if not isinstance(actions, DiscreteActions):
            return
        key, mask = masks.mask_in(info)
        name = f'`info["{key}"]`'
        if mask is None and self._mask_key:
            name, mask = f'`observation["{self._mask_key}"]`', observation[self._mask_key]
        if mask is None and self._mask_method:
            try:
                name, mask = "`action_masks()`", self._mask_method()
            except Exception as error:
                if not is_last:  # It need not work once the episode is over.
                    raise self._fault(
                        f"`action_masks` raised:\n\n{users_traceback(error)}"
                    ) from None
        if mask is None:
            return
        try:
            masked = actions.masked_by(mask)
        except ValueError as error:
            raise self._fault(f"{name} {error}.") from None
        if not masked.all():
            self.masked = masked
        elif not is_last:
            raise self._fault(f"{name} allows no action, but the episode goes on.")

    def _checked_result(self, result: Any) -> tuple[Array, float, bool, bool, Any]:
        try:
            observation, reward, terminated, truncated, info = (
                result if len(result) == 5 else from_old_api(*result)
            )
            terminated, truncated = bool(terminated), bool(truncated)
        except (TypeError, ValueError):
            raise self._fault(
                "expected `step` to return (observation, reward, terminated, truncated, info), "
                f"or (observation, reward, done, info). Received: {result!r:.300}"
            ) from None
        reward = self._checked_reward(reward)
        return self._checked(observation, "step"), reward, terminated, truncated, info

    def _checked(self, observation: Any, call: str) -> Array:
        # For a short vector, Python's sum is several times quicker than np.isfinite.
        if (
            type(observation) is np.ndarray
            and (observation.dtype is self._dtype and observation.shape == self._short_shape)
            and abs(sum(observation.tolist())) <= FLOAT32_MAX
        ):
            return observation
        try:
            return self.spaces.observation.convert(observation)
        except ValueError as error:
            raise self._fault(f"the observation from `{call}` {error}.") from None

    def _checked_reward(self, reward: Any) -> float:
        if isinstance(reward, float | int | np.number):
            value = float(reward)
        else:
            boxed = np.asarray(reward, dtype=object).ravel()
            is_number = boxed.size == 1 and hasattr(boxed[0], "__float__")
            value = float(boxed[0]) if is_number else math.nan
        if not abs(value) <= FLOAT32_MAX:
            raise self._fault(f"the reward is {reward!r:.100}, which is not one finite number.")
        return value

    def _fault(self, what: str) -> EnvError:
        return EnvError(
            f"The env in {self._place} failed at its step "
            f"{self._earlier_steps + self.episode_length} "
            f"(step {self.episode_length} of the episode): {what}"
        )


def masked_actions(envs: Sequence[CheckedEnv]) -> Array | None:
    """A row of ruled-out actions for each env, or None if none has a mask."""
    for env in envs:
        if env.masked is not None:
            free = np.zeros_like(env.masked)
            return np.array([free if each.masked is None else each.masked for each in envs])
    return None


def from_old_api(observation: Any, reward: Any, done: Any, info: Any) -> tuple[Any, ...]:
    cut = isinstance(info, dict) and bool(info.get("TimeLimit.truncated"))
    return observation, reward, done and not cut, done and cut, info


def layers_of(env: Any) -> list[Any]:
    """The env and whatever it wraps, outermost first."""
    layers = [env]
    while hasattr(inner := getattr(layers[-1], "__dict__", {}).get("env"), "reset"):
        if any(inner is layer for layer in layers):
            break
        layers.append(inner)
    return layers


def _stacks_frames(env: Any) -> bool:
    return any(type(layer).__name__.startswith("FrameStack") for layer in layers_of(env))


def time_limits(env: Any) -> list[Any]:
    if isinstance(env, FromPyEnvironment):
        return env.time_limits
    return [layer for layer in layers_of(env) if type(layer).__name__ == "TimeLimit"]


def _counts_our_steps(time_limit: Any, env: Any) -> bool:
    """Whether no wrapper around it may skip frames. Only Gymnasium's own are known not to."""
    around = itertools.takewhile(lambda layer: layer is not time_limit, layers_of(env))
    return all(
        module_of(getattr(type(layer), "step", None)).startswith(("gymnasium.", "gym."))
        and type(layer).__name__ not in _FRAME_SKIPS
        for layer in around
    )


def generators_in(root: Any) -> dict[int, Any]:
    """The random generators that an env holds, by their `id`."""
    return {id(node.value): node.value for node in walk(root) if is_generator(node.value)}


def _next_draw(generator: Any) -> int:
    return int(copy.deepcopy(generator).random() * 2**32)


def seed_generators_in(env: Any, seed: int) -> None:
    """Each gets a stream of its own."""
    for number, generator in enumerate(generators_in(env).values()):
        seed_generator(generator, [seed, number])


def seed_generator(generator: Any, entropy: list[int]) -> None:
    if isinstance(generator, random.Random):
        generator.seed(str(entropy))
        return
    bits = getattr(generator, "bit_generator", None) or generator._bit_generator
    bits.state = type(bits)(entropy).state


def own_limit(env: Any) -> int | None:
    # Under a wrapper that skips frames the true limit is lower, so this one is never reached.
    return min((wrapper._max_episode_steps for wrapper in time_limits(env)), default=None)


def takes_seed(env: Any) -> bool:
    """A wrapper's `reset(**kwargs)` takes a seed only if what it wraps does."""
    for layer in layers_of(env):
        parameters = parameters_of(layer.reset)
        if "seed" in parameters:
            return True
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            return False
    return True


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # Compiled code may have no signature.
        return {}
