"""Finds what an env's name stands for: an id, "module:Id-v0" or "file.py:ClassOrFunction"."""

import difflib
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs import registration

from keras_rl_parallel.common.errors import EnvError, users_traceback
from keras_rl_parallel.common.user_code import here
from keras_rl_parallel.envs.registry import old_gym_specs


def absolute(name: str) -> str:
    """The same name, safe from a change of the working directory."""
    origin, _, member = name.rpartition(":")
    if origin.endswith(".py"):
        return f"{Path(origin).expanduser().resolve()}:{member}"
    return name


def find(name: str) -> registration.EnvSpec | Callable[..., Any]:
    if name.endswith(".py"):
        raise ValueError(f"Name the env's class or function too, as in '{name}:MyEnv'.")
    origin, _, member = name.rpartition(":")
    if not origin:
        return _registered(member)
    module = import_origin(origin)
    if callable(getattr(module, member, None)):
        return getattr(module, member)
    try:
        return _registered(member)
    except ValueError:
        if not member.isidentifier():
            raise
    defined = [
        key for key, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", None) == module.__name__
    ]  # fmt: skip
    close = difflib.get_close_matches(member, defined, n=1)
    hint = f"Did you mean '{close[0]}'?" if close else f"It defines: {', '.join(defined)}."
    raise ValueError(f"{origin} has no class or function '{member}'. {hint}")


def _registered(env_id: str) -> registration.EnvSpec:
    given = env_id
    try:
        namespace, name, version = registration.parse_env_id(env_id)
        if version is None and env_id not in gymnasium.registry:
            newest = registration.find_highest_version(namespace, name)
            env_id = registration.get_env_id(namespace, name, newest)
        return gymnasium.spec(env_id)
    except gymnasium.error.Error as error:
        if spec := old_gym_specs().get(given):
            return spec
        raise ValueError(
            f"Unknown env {env_id!r}. {error} For an env of your own, pass "
            "'file.py:ClassName', or 'module:Id-v0' if importing a module registers it."
        ) from None


def import_origin(origin: str) -> ModuleType:
    is_file = origin.endswith(".py")
    if is_file and not here(Path(origin)).is_file():
        raise ValueError(f"This file does not exist: {origin}")
    try:
        return _import_file(Path(origin)) if is_file else importlib.import_module(origin)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{origin}.".startswith(f"{error.name}."):
            raise ValueError(
                f"The module '{origin}' was not found. Install it, or name its file with the "
                "ending .py, as in 'path/to/file.py:ClassName' for an env."
            ) from None
        raise EnvError(f"Importing {origin} raised:\n\n{users_traceback(error)}") from None


def _import_file(path: Path) -> ModuleType:
    # Not the file's own name, which may be another module's, as in "random.py".
    name = f"krp_env_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path := here(path))
    assert spec is not None and spec.loader is not None
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # It may import its neighbours.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
