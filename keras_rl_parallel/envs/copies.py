"""Makes a copy of an env equal to the original where pickling alone would not."""

import ast
import contextlib
import importlib
import inspect
import pickle
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np

from keras_rl_parallel.common import pickling
from keras_rl_parallel.common.user_code import is_users_module
from keras_rl_parallel.envs.changes import Change, EnvSnapshot, name_of
from keras_rl_parallel.envs.object_graph import Route, is_env, module_of, package_of, walk

# A module's name, the path in it of a class if any, a name, and its pickled value.
Override = tuple[str, tuple[str, ...], str, bytes]
_WINDOWS = ("pygame", "glfw")  # Packages whose objects an env makes again when it next draws.
_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "clear"}


class CannotCopy(Exception):
    """The env, or the function that makes it, cannot be sent to another process."""


def dropped_state(original: Any, payload: bytes) -> tuple[Change, ...]:
    """What an unpickled copy lacks, as when an `EzPickle` env was changed after it was made."""
    ours, theirs = EnvSnapshot(original), EnvSnapshot(copy := pickle.loads(payload))
    if not (differences := ours.differences_from(theirs)):
        return ()
    # A number or a text that each copy gets anew, such as a port, is meant to be its own.
    own_to_each = theirs.differences_from(EnvSnapshot(pickle.loads(payload)))
    changes, stuck = [], []
    for route in differences:
        value = ours.nodes[route].value if route in ours.nodes else None
        if route in own_to_each and not isinstance(value, np.ndarray | list | tuple | set):
            continue
        try:
            changes.append(ours.change_at(route, theirs))
        except Exception:
            # A class of the user's own that drops such a value knows how to do without it.
            drops = (type(ours.nodes[route[:n]].value).__getstate__ for n in range(len(route)))
            is_meant = any(is_users_module(module_of(method)) for method in drops)
            stuck += [] if is_meant or package_of(value) in _WINDOWS else [route]
    if stuck := stuck and [*{*stuck} - {*_set_by_reset(copy, theirs)}]:
        raise CannotCopy(f"a copy lacks its `{name_of(stuck[0])}`, which cannot be pickled")
    return tuple(changes)


def _set_by_reset(copy: Any, before: EnvSnapshot) -> list[Route]:
    """An episode's state need not be copied."""
    for env in [node.value for node in before.nodes.values() if is_env(node.value)][:1]:
        env.reset()
    return EnvSnapshot(copy).differences_from(before)


def overridden_constants(recipe: Any) -> tuple[Override, ...]:
    """Constants of the env's modules and classes that the user has set since importing them.

    An actor imports such a module anew. A value that is computed on import, or that the module's
    own functions change, may be meant for one process, and is left out.
    """
    names: set[str] = set()
    for node in walk(recipe):
        if issubclass(type(node.value), type | FunctionType):
            names.add(module_of(node.value))
        if type(node.value) is FunctionType and is_users_module(module_of(node.value)):
            used = map(node.value.__globals__.get, node.value.__code__.co_names)
            names |= {each.__name__ for each in used if inspect.ismodule(each)}
    modules = [name for name in names - {"__main__"} if name in sys.modules]
    return tuple(
        override for name in sorted(filter(is_users_module, modules)) for override in _in(name)
    )


def _in(module: str) -> Iterator[Override]:
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except (OSError, TypeError, SyntaxError):
        return
    written = set(_names_written_by_functions(tree))
    for path, name, literal in _literals(tree.body, ()):
        with contextlib.suppress(Exception):  # It may be gone, or not pickle.
            value = vars(_owner(module, path))[name]
            if name not in written and repr(value) != repr(literal):
                yield module, path, name, pickling.dumps(value)


def override_constants(overrides: tuple[Override, ...]) -> None:
    for module, path, name, pickled in overrides:
        owner = _owner(module, path)
        if pickling.dumps(getattr(owner, name, None)) != pickled:
            setattr(owner, name, pickle.loads(pickled))


def _owner(module: str, path: tuple[str, ...]) -> Any:
    owner = sys.modules.get(module) or importlib.import_module(module)
    for name in path:
        owner = getattr(owner, name)
    return owner


def _literals(body: list[ast.stmt], path: tuple[str, ...]) -> Iterator[tuple[Any, str, Any]]:
    for statement in body:
        if isinstance(statement, ast.ClassDef):
            yield from _literals(statement.body, (*path, statement.name))
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            pairs = [(target, statement.value)]
            if isinstance(target, ast.Tuple) and isinstance(statement.value, ast.Tuple):
                pairs = list(zip(target.elts, statement.value.elts, strict=False))
            for name, value in pairs:
                with contextlib.suppress(ValueError, TypeError):
                    if isinstance(name, ast.Name):
                        yield path, name.id, ast.literal_eval(value)


def _names_written_by_functions(tree: ast.Module) -> Iterator[str]:
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        for node in ast.walk(function):
            if isinstance(node, ast.Global):
                yield from node.names
            is_stored = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
            if isinstance(node, ast.Attribute) and node.attr in _MUTATORS:
                node, is_stored = node.value, True
            elif isinstance(node, ast.Name):
                continue  # A local variable.
            while is_stored and isinstance(node, ast.Subscript):
                node = node.value
            if is_stored and isinstance(node, ast.Name | ast.Attribute):
                yield node.id if isinstance(node, ast.Name) else node.attr
