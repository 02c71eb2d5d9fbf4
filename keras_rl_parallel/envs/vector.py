"""Calls a Gymnasium vector env, in any of its autoreset modes, and checks every result."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import EnvError, users_traceback
from keras_rl_parallel.envs import masks
from keras_rl_parallel.envs.actions import DiscreteActions
from keras_rl_parallel.envs.checked import FLOAT32_MAX, CheckedEnv, layers_of, own_limit
from keras_rl_parallel.envs.object_graph import package_of
from keras_rl_parallel.envs.observations import ArraySpec
from keras_rl_parallel.envs.running_statistics import unscale_rewards

_MODES = NEXT_STEP, SAME_STEP, DISABLED = "NextStep", "SameStep", "Disabled"
_FINAL_KEYS = ("final_obs", "final_observation")


class EpisodeEnd(NamedTuple):
    column: int
    terminated: bool
    observation: Array
    masked: Array | None
    episode_return: float
    length: int
    info: dict[str, Any]


class VectorStep(NamedTuple):
    """One call of `step`. Each array has a row for each env."""

    is_step: Array  # False for an env that only began an episode, or whose episode is over.
    is_first: Array  # Of its episode.
    rewards: Array
    ends: list[EpisodeEnd]


def inner_envs(env: Any) -> Sequence[Any]:
    """The single envs of a vector env, if they are in this process."""
    return inner.envs if isinstance(inner := layers_of(env)[-1], SyncVectorEnv) else ()


class CheckedVectorEnv(CheckedEnv):
    """The attributes that it has from a single env are those of the first of its envs.

    Not every vector env can reset a part of itself. So an env whose episode is cut at `limit` goes
    on unobserved until it ends by itself, or until all are cut.

    Attributes:
        observations, masks: What each env's next action is chosen on. They are never overwritten.
    """

    def __init__(self, env: Any, *, limit: int | None, owned: bool, place: str) -> None:
        _refuse_statistics_in_processes(env)
        super().__init__(env, limit=limit, owned=owned, place=place)
        self.size = size = int(env.num_envs)
        self.observations: Array = np.zeros(0)
        self.masks: Array | None = None
        self._mode, self._is_mode_declared = _autoreset_mode(env)
        self._is_made_of_envs = isinstance(layers_of(env)[-1], SyncVectorEnv | AsyncVectorEnv)
        self._seeds: list[int] = []
        self._calls = 0
        spec = self.spaces.observation
        is_plain = isinstance(spec, ArraySpec) and not spec.counts
        self._usual_batch = ((size, *spec.shape), self._dtype) if is_plain else None
        self._is_playing, self._awaits_reset = np.zeros((2, size), bool)
        self._returns, self._lengths = np.zeros(size), np.zeros(size, np.int64)
        self._mask_method = self._batched_mask_method()
        inner_methods = (masks.mask_method(layers_of(e), self.spaces) for e in inner_envs(env))
        self._inner_mask_methods = [*filter(None, inner_methods)]
        self._masks_before: Array | None = None  # The latest step.
        if not limit and (limits := [*map(own_limit, inner_envs(env))]) and all(limits):
            self.limit = max(filter(None, limits))
        for inner in inner_envs(env):
            self._undo += unscale_rewards(layers_of(inner))

    @property
    def calls(self) -> int:
        return self._calls + self._resets

    def reset_each(self, seeds: Sequence[int]) -> None:
        """With a seed for each env, if it takes that many, and otherwise with the first."""
        self._seeds = [*seeds, *range(max(seeds) + 1, max(seeds) + 1 + self.size - len(seeds))]
        try:
            self.reset(seeds[0])
        finally:
            self._seeds = []

    def step_all(self, actions: Array) -> VectorStep:
        self._calls += 1
        if self.has_changes:  # Its envs are hardly ever all between episodes.
            self.take_changes()
        # A batched simulator takes microseconds, so the usual result passes with few calls.
        try:
            given = self.raw.step(self.spaces.action.batch_to_env(actions))
        except (Exception, SystemExit) as error:
            raise self._fault(f"`step` raised:\n\n{users_traceback(error)}") from None
        rewards, terminated, is_done, info = self._checked_outcome(given)
        is_step, was_reset = self._is_playing, self._awaits_reset
        if not self._is_mode_declared:
            self._check_mode(info, (is_done | (rewards != 0)) & was_reset)
        self.observations = self._checked_batch(given[0], "step")
        self._lengths += is_step
        self._returns += rewards  # They start again with each episode.
        has_ended = is_step & (is_done | (self._lengths == self.limit) if self.limit else is_done)
        self._masks_before = self.masks
        self.masks = self._masks_of(given[0], info, is_step & ~has_ended)
        ends = [
            self._end(column, bool(terminated[column]), bool(is_done[column]), info)
            for column in has_ended.nonzero()[0].tolist()
        ]
        step = VectorStep(is_step, self._lengths == 1, rewards, ends)
        if is_step[0]:
            self.episode_return, self.episode_length = (
                self._returns[0].item(),
                int(self._lengths[0]),
            )
        if ends or np.count_nonzero(is_step) < self.size:
            self._begin_next_episodes(has_ended, is_done & ~was_reset)
        return step

    def _reset_env(self, seed: int | None) -> Array:
        seeds = self._seeds if self._seeds and self._is_made_of_envs else seed
        self.observations, self.masks = self._first_observations(seed=seeds)
        self._is_playing, self._awaits_reset = np.ones(self.size, bool), np.zeros(self.size, bool)
        self._returns[:] = self._lengths[:] = 0
        return self.observations[0]

    def _first_observations(self, **arguments: Any) -> tuple[Array, Array | None]:
        with self._reporting("reset"):
            observations, info = self.raw.reset(**arguments)
        is_reset = arguments.get("options", {}).get("reset_mask", np.ones(self.size, bool))
        masked = self._masks_of(observations, info or {}, is_reset)
        return self._checked_batch(observations, "reset"), masked

    def _begin_next_episodes(self, has_ended: Array, is_done: Array) -> None:
        begins = is_done
        if self._mode == NEXT_STEP:
            begins, self._awaits_reset = self._awaits_reset, is_done
        elif self._mode == DISABLED:
            begins = is_done | has_ended
            observations, masked = self._first_observations(options={"reset_mask": begins.copy()})
            self.observations[begins] = observations[begins]
            if masked is not None or self.masks is not None:
                new, old = (False if each is None else each for each in (masked, self.masks))
                self.masks = np.where(begins[:, None], new, old)
        self._is_playing = (self._is_playing & ~has_ended) | begins
        self._returns[begins] = self._lengths[begins] = 0
        if not (self._is_playing | self._awaits_reset).any():
            self._reset_env(None)

    def _end(self, column: int, terminated: bool, is_done: bool, info: Any) -> EpisodeEnd:
        own, observation = _info_of(info, column), self.observations[column].copy()
        masked = None if self.masks is None else self.masks[column].copy()
        if is_done and self._mode == SAME_STEP:
            final = next((own[key] for key in _FINAL_KEYS if own.get(key) is not None), None)
            if final is None and not terminated:
                raise self._fault(
                    'its autoreset mode is SAME_STEP, so `step` must give `info["final_obs"]`, '
                    "from which a truncated episode's value is estimated."
                )
            own = own.get("final_info") or {}
            if final is not None:
                observation = self._checked(final, "step").copy()
                masked = self._masked(self._mask_in(final, own))
                if masked is None and self._masks_before is not None:
                    # A method's last mask went with the reset. The one before is nearest to it.
                    masked = self._masks_before[column]
        totals = self._returns[column].item(), int(self._lengths[column])
        return EpisodeEnd(column, terminated, observation, masked, *totals, own)

    def _check_mode(self, info: Any, played_during_reset: Array) -> None:
        if any(_has(info, key) for key in _FINAL_KEYS):
            self._mode = SAME_STEP
        elif played_during_reset.any():
            raise self._fault(
                "it seems to reset an env in the step that ends its episode, where Gymnasium's "
                'default is the next step. Set `metadata["autoreset_mode"]` to the '
                "`gymnasium.vector.AutoresetMode` that it follows."
            )

    def _checked_outcome(self, given: Any) -> tuple[Array, Array, Array, Any]:
        """The rewards, which envs terminated, which are done in either way, and the info."""
        try:
            _, rewards, terminated, truncated, info = given
            rewards = np.array(rewards, np.float64).reshape(self.size)
            terminated = np.array(terminated, bool).reshape(self.size)
            is_done = terminated | np.asarray(truncated, bool).reshape(self.size)
        except (TypeError, ValueError):
            raise self._fault(
                "expected `step` to return (observations, rewards, terminations, truncations, "
                f"infos), each for {self.size} envs. Received: {given!r:.300}"
            ) from None
        if not _fits_float32(rewards):
            raise self._fault(f"expected {self.size} finite rewards. Received: {rewards!r:.200}")
        return rewards, terminated, is_done, info or {}

    def _checked_batch(self, given: Any, call: str) -> Array:
        spec = self.spaces.observation
        is_usual = type(given) is np.ndarray and (given.shape, given.dtype) == self._usual_batch
        if is_usual and (given.dtype.kind != "f" or _fits_float32(given)):
            return given.copy()
        rows = [self._checked(row, call) for row in self._rows_of(given, call)]
        return np.array(rows, spec.dtype)

    def _rows_of(self, observations: Any, call: str) -> list[Any]:
        space = gymnasium.vector.utils.batch_space(self.raw.single_observation_space, 1)
        with contextlib.suppress(LookupError, TypeError, ValueError):
            if len(rows := [*gymnasium.vector.utils.iterate(space, observations)]) == self.size:
                return rows
        raise self._fault(
            f"expected `{call}` to give a batch of {self.size} observations. "
            f"Received: {observations!r:.200}"
        )

    def _batched_mask_method(self) -> Any:
        """`action_masks()` of the vector env, or of each of its processes."""
        spaces, inner = self.spaces, layers_of(self.raw)[-1]
        if own := masks.mask_method(layers_of(self.raw), spaces, is_batched=True):
            return own
        is_remote = isinstance(inner, AsyncVectorEnv) and isinstance(spaces.action, DiscreteActions)
        if is_remote and _has_in_each_process(inner, "action_masks"):
            return lambda: [masks.by_element(m, spaces.action) for m in inner.call("action_masks")]
        return None

    def _masks_of(self, observations: Any, info: Any, must_act: Array) -> Array | None:
        if not isinstance(self.spaces.action, DiscreteActions):
            return None
        if key := info and next((key for key in masks.MASK_KEYS if _has(info, key)), None):
            rows = [_info_of(info, column, key).get(key) for column in range(self.size)]
        elif self._mask_key:
            rows = observations[self._mask_key]
        elif self._mask_method:
            with self._reporting("action_masks"):
                rows = self._mask_method()
        elif len(self._inner_mask_methods) == self.size:
            with self._reporting("action_masks"):
                rows = [*map(_mask_from, self._inner_mask_methods, must_act)]
        else:
            return None
        free = np.zeros(self.spaces.action.size, bool)
        masked = np.array([free if row is None else self._masked(row, False) for row in rows])
        if (must_act & (allows_none := masked.all(axis=1))).any():
            raise self._fault("a mask allows no action, but the episode goes on.")
        masked[allows_none] = False
        return masked

    def _mask_in(self, observation: Any, info: Any) -> Any:
        mask = masks.mask_in(info)[1]
        return observation[self._mask_key] if mask is None and self._mask_key else mask

    def _masked(self, mask: Any, frees_empty: bool = True) -> Array | None:
        if mask is None or not isinstance(actions := self.spaces.action, DiscreteActions):
            return None
        try:
            masked = actions.masked_by(mask)
        except ValueError as error:
            raise self._fault(f"an action mask {error}.") from None
        return None if frees_empty and masked.all() else masked

    @contextlib.contextmanager
    def _reporting(self, call: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise self._fault(f"`{call}` raised:\n\n{users_traceback(error)}") from None

    def _fault(self, what: str) -> EnvError:
        return EnvError(f"The vector env in {self._place} failed at its step {self._calls}: {what}")


def _has_in_each_process(env: AsyncVectorEnv, name: str) -> bool:
    """Asking for an attribute that is not there would end its processes."""
    if hasattr(gymnasium.Env, "has_wrapper_attr"):  # From Gymnasium 1.1.
        return all(env.call("has_wrapper_attr", name))
    return all(name in names for names in env.call("__dir__"))


def _refuse_statistics_in_processes(env: Any) -> None:
    inner = layers_of(env)[-1]
    wrappers = inner.call("__str__")[0] if isinstance(inner, AsyncVectorEnv) else ""
    if found := re.search(r"Normalize(Observation|Reward)(?=<)", wrappers):
        raise ValueError(
            f"Each env of the vector env has a {found[0]}, with running statistics of its own. "
            f"Remove `{found[0]}(...)`: the agent standardizes observations and rewards itself."
        )


def _fits_float32(values: Array) -> bool:
    return bool(np.maximum.reduce(np.abs(values), None, initial=0) <= FLOAT32_MAX)


def _autoreset_mode(env: Any) -> tuple[str, bool]:
    """The mode, and whether that is more than Gymnasium's default."""
    inner = layers_of(env)[-1]
    # The attribute comes first, as vector envs of the same class of env share their `metadata`.
    given = getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if given is None:
        return NEXT_STEP, package_of(inner) == "gymnasium"
    word = str(getattr(given, "value", given)).lower().replace("_", "").replace("-", "")
    for mode in _MODES:
        if mode.lower() == word:
            return mode, True
    raise ValueError(
        'Expected `metadata["autoreset_mode"]` to be a `gymnasium.vector.AutoresetMode`. '
        f"Received: {given!r:.100}"
    )


def _mask_from(method: Callable[[], Any], must_act: bool) -> Any:
    """It need not work once the episode is over."""
    with contextlib.suppress(*[] if must_act else [Exception]):
        return method()


def _has(info: Any, key: str) -> bool:
    """`DictInfoToList` gives a list of infos."""
    infos = [info] if isinstance(info, Mapping) else info
    return any(each.get(key) is not None for each in infos)


def _info_of(info: Any, column: int, *only: str) -> dict[str, Any]:
    """One env's own. Under "_key", a vector env says which of its envs have "key"."""
    if not isinstance(info, Mapping):
        return dict(info[column])
    own = {}
    for key in only or info:
        value, present = info[key], info.get(f"_{key}")
        if (str(key)[0:1] == "_" and key[1:] in info) or not (present is None or present[column]):
            continue
        if isinstance(value, Mapping):
            own[key] = _info_of(value, column)
        else:
            is_batch = isinstance(value, list | tuple) or np.ndim(value) > 0
            own[key] = value[column] if is_batch and len(value) > column else value
    return own
