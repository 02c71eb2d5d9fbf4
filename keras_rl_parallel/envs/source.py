"""One way to make copies of an env, whichever form the user gave it in."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import json
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from keras_rl_parallel.common import pickling
from keras_rl_parallel.common.errors import EnvError, users_traceback
from keras_rl_parallel.common.settings import Rule, refuse_unknown
from keras_rl_parallel.common.user_code import is_users_module
from keras_rl_parallel.envs import changes, copies, lookup
from keras_rl_parallel.envs.checked import CheckedEnv, generators_in, layers_of, parameters_of
from keras_rl_parallel.envs.copies import CannotCopy
from keras_rl_parallel.envs.edits import EditLog, member_names
from keras_rl_parallel.envs.identity import EnvIdentity, digest_of, identify
from keras_rl_parallel.envs.indices import IndexLease
from keras_rl_parallel.envs.object_graph import is_env, module_of, package_of, walk
from keras_rl_parallel.envs.probe import probe_of
from keras_rl_parallel.envs.registry import creator_of
from keras_rl_parallel.envs.rendering import render_arguments
from keras_rl_parallel.envs.running_statistics import settle_observation_statistics
from keras_rl_parallel.envs.spaces import Spaces, is_a
from keras_rl_parallel.envs.vector import CheckedVectorEnv, inner_envs


def _named_arguments(value: Any) -> dict[str, Any]:
    if not (isinstance(value, Mapping) and all(isinstance(name, str) for name in value)):
        raise TypeError
    return dict(value)


ENV_KWARGS = Rule("a dict of arguments by name", _named_arguments).or_(None)


@dataclasses.dataclass(frozen=True)
class _Pickled:
    """Unpickled once for each copy, so that no two share an instance or a closure."""

    payload: bytes
    dropped: tuple[changes.Change, ...] = ()  # What pickling leaves out.


class BuiltEnv(NamedTuple):
    env: Any
    recipe: Any  # What a callback's changes apply to.
    limit: int | None  # That of its registration, which nothing in it applies yet.
    is_owned: bool  # False for the user's own instance, which must stay open.


@dataclasses.dataclass(frozen=True)
class EnvSource:
    """Makes copies of an env. `target` is a name, a callable, or an instance, perhaps pickled."""

    target: Any
    name: str
    renders: bool = False
    overrides: tuple[copies.Override, ...] = ()
    keywords: bytes = b""  # The pickled `env_kwargs` of a target that is a name.
    edits: EditLog = dataclasses.field(default_factory=EditLog, compare=False)

    @classmethod
    def of(cls, env: Any, argument: str = "env") -> "EnvSource":
        if isinstance(env, EnvSource):
            return env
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

    def with_kwargs(self, env_kwargs: Mapping[str, Any] | None) -> "EnvSource":
        """A source whose copies are made with these arguments too."""
        if not (given := ENV_KWARGS.check("env_kwargs", env_kwargs)):
            return self
        if is_env(self.target):
            raise ValueError(
                "`env_kwargs` are for making an env, and this one is made already. Pass its class, "
                "or leave them out."
            )
        code = self.code
        parameters = parameters_of(creator_of(code) if isinstance(code, EnvSpec) else code)
        if parameters and not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            known = [*parameters, *["max_episode_steps"] * isinstance(code, EnvSpec)]
            refuse_unknown(given, known, f"`env_kwargs`: {self.name}", {})
        if not isinstance(self.target, str):
            maker = _with_arguments(self.target, given)
            return dataclasses.replace(self, target=maker)
        try:
            own = pickle.loads(self.keywords) if self.keywords else {}
            return dataclasses.replace(self, keywords=pickling.dumps(given | own))
        except Exception as error:
            raise ValueError(
                f"`env_kwargs` cannot be copied ({error}). Pass a function that makes the env, "
                "with its own connections and files."
            ) from None

    @property
    def plain_kwargs(self) -> dict[str, Any]:
        """Those of a name's `env_kwargs` that a command line can give."""
        given = pickle.loads(self.keywords) if self.keywords else {}
        return {name: value for name, value in given.items() if _is_json(value)}

    @property
    def for_users(self) -> Any:
        """The target, for code of the user's that makes the env itself."""
        if not self.keywords:
            return self.target
        code = self.code
        return functools.partial(gymnasium.make, code) if isinstance(code, EnvSpec) else code

    @property
    def holds_instance(self) -> bool:
        return bool(_held_envs(self.target))

    @property
    def code(self) -> Any:
        """The target, with a name looked up."""
        if not isinstance(self.target, str):
            return self.target
        found = lookup.find(self.target)
        return _with_arguments(found, pickle.loads(self.keywords)) if self.keywords else found

    @property
    def recipe(self) -> Any:
        """All that a copy is made from."""
        return _with_class(self.code)

    def rendering(self) -> "EnvSource":
        """A source whose copies draw into arrays, if they can be told to."""
        return dataclasses.replace(self, renders=True)

    def portable(self) -> "EnvSource":
        """A source that can be sent to an actor. Raises `CannotCopy`."""
        try:
            overrides = copies.overridden_constants(self.recipe)
            if isinstance(self.target, str):
                if isinstance(found := lookup.find(self.target), EnvSpec):
                    pickling.dumps(found)  # It travels with the registry.
                return dataclasses.replace(self, overrides=overrides)
            payload = pickling.dumps(self.target)
            dropped = copies.dropped_state(self.target, payload) if self.holds_instance else ()
        except CannotCopy:
            raise
        except Exception as error:
            raise CannotCopy(f"{type(error).__name__}: {error}") from None
        return dataclasses.replace(self, target=_Pickled(payload, dropped), overrides=overrides)

    def build(self, index: int, *, place: str) -> "BuiltEnv":
        """A copy as the user's code makes it."""
        target = self.code
        is_bare = isinstance(target, EnvSpec) and not target.additional_wrappers
        try:
            copies.override_constants(self.overrides)
            recipe = _unpickled(target)
            env = build_env(recipe, index, renders=self.renders)
        except (Exception, SystemExit) as error:
            raise EnvError(
                f"Making the env {self.name} in {place} raised:\n\n{users_traceback(error)}"
            ) from None
        if not is_env(env):
            raise TypeError(
                f"Expected {self.name} to make an env, with `reset` and `step`. "
                f"Received: {env!r:.200}"
            )
        owned = not any(layer is users for layer in layers_of(env) for users in _held_envs(target))
        limit = target.max_episode_steps if is_bare else None
        return BuiltEnv(env, _with_class(recipe), limit, owned)

    def make(self, index: int, *, limit: int | None, place: str) -> CheckedEnv:
        env, recipe, own_limit, owned = self.build(index, place=place)
        is_vector = isinstance(env, gymnasium.vector.VectorEnv)
        try:
            if is_a(env, "VecEnv") or (is_a(env, "VectorEnv") and not is_vector):
                raise ValueError(
                    f"Expected a single env or a `gymnasium.vector.VectorEnv`. Received a "
                    f"{type(env).__name__} of another library. Pass what makes one of its envs; "
                    "`actors` and `envs_per_actor` say how many run."
                )
            checked = (CheckedVectorEnv if is_vector else CheckedEnv)(
                env, limit=limit or own_limit, owned=owned, place=place
            )
        except ValueError:
            if owned and hasattr(env, "close"):
                env.close()
            raise
        checked.recipe, checked.edits = recipe, self.edits
        if owned:
            # In the calling process, those of classes, modules and closures are the user's too.
            users = [self.code, *map(type, layers_of(env))] if place == "this process" else None
            shared = generators_in(users)
            checked.adopt_generators(
                g for key, g in generators_in(env).items() if key not in shared
            )
        return checked

    def inspect(self) -> "InspectedEnv":
        """Make one copy, read its spaces and close it. It is neither reset nor stepped."""
        lease = IndexLease()
        with contextlib.ExitStack() as undo:
            undo.callback(lease.release)
            undo.callback(os.chdir, Path.cwd())  # An env may move to its simulator's folder.
            (index,) = lease.take(1)
            make = functools.partial(self.make, index, limit=None, place="this process")
            env = undo.enter_context(probe_of(make, self.name))
            layers, held = layers_of(env.given), _held_envs(self.code)
            is_users = any(env.given is each for each in held)
            for each in (env.given, *inner_envs(env.given)[:1]):
                # The wrappers of a vector env's own envs have different statistics even now.
                may_freeze = is_users and each is env.given
                settle_observation_statistics(layers_of(each), is_users_instance=may_freeze)
            kind = getattr(getattr(layers[-1], "spec", None), "id", type(layers[-1]).__name__)
            probe_digest = "" if held else digest_of(env.given)
            names = member_names(
                [*layers, *(x for e in inner_envs(env.given)[:1] for x in layers_of(e))]
            )
            may_share = not (is_stock(env.given) or "index" in parameters_of(self.code))
        size = env.size if isinstance(env, CheckedVectorEnv) else 0
        return InspectedEnv(self, env.spaces, env.limit, kind, probe_digest, may_share, size, names)


@dataclasses.dataclass(frozen=True)
class InspectedEnv:
    """An env's source, with what one copy of it has shown."""

    source: EnvSource
    spaces: Spaces
    limit: int | None
    kind: str = ""
    probe_digest: str = ""  # Of a new copy's attributes, which show what it has read from files.
    may_share_simulator: bool = False  # Its copies are not known to be independent.
    vector_size: int = 0  # The `num_envs` of a vector env.
    member_names: frozenset[str] = frozenset()  # Empty if they are not known.

    def identity(self) -> EnvIdentity:
        """As it is now, for the user may change an instance or a closure at any time."""
        return identify(self.source.recipe, self.kind, self.probe_digest + self.source.edits.digest)

    def with_own_edits(self) -> "InspectedEnv":
        """For a run, which must not edit the envs of another."""
        return dataclasses.replace(self, source=dataclasses.replace(self.source, edits=EditLog()))


def is_stock(env: Any) -> bool:
    """Whether it is all Gymnasium's or the Atari emulator's, whose copies share nothing."""
    if any(package_of(layer) not in ("gymnasium", "ale_py") for layer in layers_of(env)):
        return False
    code = (n.value for n in walk(env) if issubclass(type(n.value), type | FunctionType))
    return not any(is_users_module(module_of(each)) for each in code)


def _is_json(value: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return bool(json.dumps(value, allow_nan=False))
    return False


def _with_arguments(maker: Any, arguments: dict[str, Any]) -> Any:
    if not isinstance(maker, EnvSpec):
        return functools.partial(maker, **arguments)
    limit = arguments.pop("max_episode_steps", maker.max_episode_steps)
    return dataclasses.replace(maker, kwargs=maker.kwargs | arguments, max_episode_steps=limit)


def _unpickled(target: Any) -> Any:
    if not isinstance(target, _Pickled):
        return target
    changes.apply(copy := pickle.loads(target.payload), target.dropped)
    return copy


def _with_class(recipe: Any) -> Any:
    """A registration as its class and its arguments, in the same form in every process."""
    if not isinstance(recipe, EnvSpec):
        return recipe
    wrappers = [(each.entry_point, each.kwargs) for each in recipe.additional_wrappers]
    return creator_of(recipe), recipe.kwargs, recipe.max_episode_steps, wrappers


def build_env(target: Any, index: int, *, renders: bool = False) -> Any:
    if is_env(target):
        return target
    if not isinstance(target, EnvSpec):
        arguments: dict[str, Any] = {"index": index} if "index" in parameters_of(target) else {}
        return target(**arguments | (render_arguments(target) if renders else {}))
    # Not `gymnasium.make`, whose checker and time limit refuse envs with the old API.
    creator = creator_of(target)
    env = creator(**_own_copy(target.kwargs) | (render_arguments(creator) if renders else {}))
    if isinstance(env, gymnasium.Env):
        env.unwrapped.spec = target
    if target.additional_wrappers and target.max_episode_steps:
        env = gymnasium.wrappers.TimeLimit(env, target.max_episode_steps)  # Inside those.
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
