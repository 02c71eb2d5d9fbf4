"""One way to make copies of an env, whichever form the user gave it in."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import os
import pickle
import time
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from keras_rl_parallel.common import pickling
from keras_rl_parallel.common.errors import EnvError, users_traceback
from keras_rl_parallel.envs import lookup
from keras_rl_parallel.envs.checked import CheckedEnv, layers_of, parameters_of
from keras_rl_parallel.envs.indices import IndexLease
from keras_rl_parallel.envs.probe import close_probe, own_children
from keras_rl_parallel.envs.rendering import render_arguments
from keras_rl_parallel.envs.spaces import Spaces


class CannotCopy(Exception):
    """The env, or the function that makes it, cannot be sent to another process."""


@dataclasses.dataclass(frozen=True)
class _Pickled:
    """Unpickled once for each copy, so that no two share an instance or a closure."""

    payload: bytes


@dataclasses.dataclass(frozen=True)
class EnvSource:
    """`target` is a name, a callable, an instance, or one of those pickled."""

    target: Any
    name: str
    renders: bool = False

    @classmethod
    def of(cls, env: Any, argument: str = "env") -> "EnvSource":
        if isinstance(env, str | os.PathLike):
            name = os.fsdecode(env).strip()
            return cls(lookup.absolute(name), name)
        if is_env(env):
            inner = getattr(env, "unwrapped", env)
            return cls(env, getattr(getattr(inner, "spec", None), "id", type(inner).__name__))
        if callable(env):
            name = getattr(getattr(env, "func", env), "__name__", type(env).__name__)
            return cls(env, "env" if name == "<lambda>" else name)
        raise TypeError(
            f"Expected `{argument}` to be a Gymnasium id, 'module:Id-v0', 'file.py:ClassName', "
            f"a callable that makes an env, or an env. Received: {env!r:.200}"
        )

    @property
    def holds_instance(self) -> bool:
        return bool(_held_envs(self.target))

    @property
    def code(self) -> Any:
        """The target, with a name looked up."""
        return lookup.find(self.target) if isinstance(self.target, str) else self.target

    def rendering(self) -> "EnvSource":
        """A source whose copies draw into arrays, if they can be told to."""
        return dataclasses.replace(self, renders=True)

    def portable(self) -> "EnvSource":
        """A source that can be sent to an actor. Raises `CannotCopy`."""
        try:
            if isinstance(self.target, str):
                if isinstance(found := lookup.find(self.target), EnvSpec):
                    pickling.dumps(found)  # It travels with the registry.
                return self
            payload = pickling.dumps(self.target)
            if self.holds_instance:
                pickle.loads(payload)
        except Exception as error:
            raise CannotCopy(f"{type(error).__name__}: {error}") from None
        return dataclasses.replace(self, target=_Pickled(payload))

    def make(self, index: int, *, limit: int | None, place: str) -> CheckedEnv:
        target = self.code
        if isinstance(target, EnvSpec):
            limit = limit or target.max_episode_steps
        try:
            env = build_env(target, index, renders=self.renders)
        except (Exception, SystemExit) as error:
            raise EnvError(
                f"Making the env {self.name} in {place} raised:\n\n{users_traceback(error)}"
            ) from None
        if not is_env(env):
            raise TypeError(
                f"Expected {self.name} to make an env, with `reset` and `step`. "
                f"Received: {env!r:.200}"
            )
        held = _held_envs(target)
        owned = not any(layer is users for layer in layers_of(env) for users in held)
        try:
            if isinstance(env, gymnasium.vector.VectorEnv):
                raise ValueError(
                    "Expected a single env. Received a vector env. Pass what makes one copy; "
                    "`actors` and `envs_per_actor` say how many run."
                )
            return CheckedEnv(env, limit=limit, owned=owned, place=place)
        except ValueError:
            if owned and hasattr(env, "close"):
                env.close()
            raise

    def inspect(self) -> "InspectedEnv":
        """Make one copy, read its spaces and close it. It is neither reset nor stepped."""
        lease, children = IndexLease(), own_children()
        try:
            (index,) = lease.take(1)
            for pause in (0.1, 0.5, None):  # A flaky env may fail to start now and then.
                try:
                    env = self.make(index, limit=None, place="this process")
                    break
                except EnvError:
                    if pause is None:
                        raise
                    time.sleep(pause)
            close_probe(env, children)
        finally:
            lease.release()
        return InspectedEnv(self, env.spaces, env.limit)


@dataclasses.dataclass(frozen=True)
class InspectedEnv:
    source: EnvSource
    spaces: Spaces
    limit: int | None


def is_env(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "step") and hasattr(value, "reset")


def build_env(target: Any, index: int, *, renders: bool = False) -> Any:
    if isinstance(target, _Pickled):
        target = pickle.loads(target.payload)
    if is_env(target):
        return target
    if not isinstance(target, EnvSpec):
        arguments: dict[str, Any] = {"index": index} if "index" in parameters_of(target) else {}
        return target(**arguments | (render_arguments(target) if renders else {}))
    # Not `gymnasium.make`, whose checker and time limit refuse envs with the old API.
    creator: Any = target.entry_point
    creator = load_env_creator(creator) if isinstance(creator, str) else creator
    env = creator(**_own_copy(target.kwargs) | (render_arguments(creator) if renders else {}))
    if isinstance(env, gymnasium.Env):
        env.unwrapped.spec = target
    for wrapper in target.additional_wrappers:
        env = load_env_creator(wrapper.entry_point)(env=env, **_own_copy(wrapper.kwargs or {}))
    return env


def _own_copy(kwargs: dict[str, Any]) -> dict[str, Any]:
    """So that envs which change an argument do not change each other's."""
    try:
        return copy.deepcopy(kwargs)
    except TypeError:  # It holds a lock or a connection, and is meant to be shared.
        return kwargs


def _held_envs(target: Any) -> list[Any]:
    """Envs that existed before `target` is called, as in `lambda: env`. They are the user's."""
    values = [target]
    if isinstance(target, functools.partial):
        values += [*target.args, *target.keywords.values(), *_held_envs(target.func)]
    elif inspect.isfunction(target):
        with contextlib.suppress(ValueError):  # A closure's cell may still be empty.
            found = inspect.getclosurevars(target)
            values += [*found.nonlocals.values(), *found.globals.values()]
        values += target.__defaults__ or ()
    return [value for value in values if is_env(value)]
