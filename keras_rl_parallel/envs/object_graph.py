"""Lists all that an env is made from: attributes, arguments, closures, and the user's own code.

Each value is found by a route from the root, and the same route finds its counterpart in a copy.
That is how envs are compared, and how a change to one is carried to its copies.
"""

import collections
import contextlib
import dis
import enum
import functools
import hashlib
import pickle
import random
import sys
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.common.user_code import is_users_file, is_users_module

Step = tuple[str, Any]  # One of attribute, item, cell, global, owner and type, and its key.
Route = tuple[Step, ...]
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)

_MOST_NODES, _MOST_ITEMS = 20_000, 200  # A longer container is compared as a whole.
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, enum.Enum, PurePath)
_SEQUENCES = (list, tuple, collections.deque)
_PARTS = {
    functools.partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}
# Packages whose objects are machinery, and say nothing about the task.
_MACHINERY = {
    *("logging", "threading", "_thread", "queue", "socket", "io", "_io", "tempfile", "weakref"),
    *("multiprocessing", "concurrent", "asyncio", "subprocess", "psutil", "pygame", "matplotlib"),
    *("keras", "tensorflow", "keras_rl_parallel"),
}


class Node(NamedTuple):
    route: Route
    value: Any
    is_leaf: bool
    first_route: Route  # Another than `route` if the same object was met before.


def is_env(value: Any) -> bool:
    try:
        return not isinstance(value, type) and hasattr(value, "step") and hasattr(value, "reset")
    except Exception:  # Such as a dict whose `__getattr__` raises KeyError.
        return False


def is_generator(value: Any) -> bool:
    return issubclass(type(value), _GENERATORS) and type(value) is not random.SystemRandom


def package_of(value: Any) -> str:
    """The package of a class, or of an object's class."""
    kind = value if issubclass(type(value), type) else type(value)
    return module_of(kind).partition(".")[0]


def module_of(definition: Any) -> str:
    """Of a class or a function. Some of SWIG's classes have none."""
    return str(getattr(definition, "__module__", None) or "builtins")


def walk(root: Any) -> list[Node]:
    """The nearest first."""
    nodes: list[Node] = []
    first_routes: dict[int, Route] = {}
    waiting = collections.deque[tuple[Route, Any]]([((), root)])
    while waiting and len(nodes) < _MOST_NODES:
        route, value = waiting.popleft()
        is_plain = issubclass(type(value), _PLAIN)
        has_identity = not (is_plain or type(value) is tuple)
        first_route = first_routes.setdefault(id(value), route) if has_identity else route
        parts = None
        if not is_plain and first_route == route:
            with contextlib.suppress(Exception):  # What cannot be looked into is taken as a whole.
                parts = _parts_of(value)
        nodes.append(Node(route, value, parts is None, first_route))
        waiting += [((*route, step), part) for step, part in parts or ()]
    return nodes


def label(node: Node) -> str:
    """A text that is equal for equal values, also in another process, leaving out their parts."""
    value, kind = node.value, type(node.value)
    if issubclass(kind, _PLAIN):
        return repr(value)
    if issubclass(kind, type | ModuleType | FunctionType):
        return _name_of(value)
    if issubclass(kind, _GENERATORS) or package_of(kind) in _MACHINERY:
        return kind.__name__
    if node.first_route != node.route:
        return f"the same as {node.first_route}"
    if not node.is_leaf:
        return f"{kind.__name__} {len(value) if issubclass(kind, _SEQUENCES) else ''}"
    return f"{kind.__name__} {_content_of(value)}"


def find(root: Any, route: Route) -> Any:
    """Raises LookupError or AttributeError if this root has no such value."""
    for kind, key in route:
        if kind == "type":
            root = type(root)
        elif kind == "cell":
            root = root.__closure__[key].cell_contents
        elif kind == "attribute":
            root = vars(root)[key] if key in getattr(root, "__dict__", ()) else getattr(root, key)
        elif kind == "owner":
            root = vars(root.__self__)[key]
        elif kind == "global":
            root = namespace_of(root, key)[key[-1]]
        else:
            root = root[key]
    return root


def namespace_of(function: FunctionType, names: tuple[str, ...]) -> dict[str, Any]:
    """Where a function finds a global, which is `name` or `module.name`."""
    return vars(function.__globals__[names[0]]) if names[1:] else function.__globals__


def _parts_of(value: Any) -> list[tuple[Step, Any]] | None:
    """None for a value that is compared as a whole. No code of the value's own is run."""
    kind = type(value)
    if issubclass(kind, dict) and len(value) <= _MOST_ITEMS:
        has_plain_keys = all(isinstance(key, _PLAIN) for key in value)
        return [(("item", key), part) for key, part in value.items()] if has_plain_keys else None
    if issubclass(kind, _SEQUENCES) and len(value) <= _MOST_ITEMS:
        return [(("item", place), part) for place, part in enumerate(value)]
    if kind is MethodType and not is_env(owner := value.__self__) and _is_open(type(owner)):
        # Such as an experiment's `make_env`, whose other attributes are no part of the env.
        used = names_reached(type(owner), [value.__name__]) & vars(owner).keys()
        own = [(("owner", name), vars(owner)[name]) for name in sorted(used)]
        return [(("attribute", "__func__"), value.__func__), *own]
    if kind in _PARTS:
        return [(("attribute", name), getattr(value, name)) for name in _PARTS[kind]]
    if kind is FunctionType:
        return [*_parts_of_function(value)]
    if issubclass(kind, type):
        return [*_parts_of_class(value)] if is_users_module(module_of(value)) else None
    if not _is_open(kind):
        return None
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    attributes = dict(vars(value)) if kind.__dictoffset__ else {}
    for name in slots:
        with contextlib.suppress(AttributeError):
            attributes |= {} if name[:2] == "__" else {name: object.__getattribute__(value, name)}
    return [(("type", None), kind), *((("attribute", k), v) for k, v in sorted(attributes.items()))]


def _is_open(kind: type) -> bool:
    """Whether its attributes are all there is to an object of this class."""
    whole = (dict, set, frozenset, np.ndarray, ModuleType, *_SEQUENCES, *_GENERATORS)
    if issubclass(kind, whole) or package_of(kind) in _MACHINERY:
        return False
    if is_users_module(module_of(kind)) or package_of(kind) in ("gym", "gymnasium", "types"):
        return True
    has_own_pickling = any(
        getattr(kind, name) is not getattr(object, name) for name in ("__reduce__", "__getstate__")
    )
    return hasattr(kind, "reset") or (bool(kind.__dictoffset__) and not has_own_pickling)


def _parts_of_class(kind: type) -> Iterator[tuple[Step, Any]]:
    yield ("attribute", "__bases__"), kind.__bases__
    for name, value in sorted(vars(kind).items()):
        is_bookkeeping = name.startswith(("__", "_abc_")) and not isinstance(value, FunctionType)
        if not is_bookkeeping:
            yield ("attribute", name), value


def _parts_of_function(function: FunctionType) -> Iterator[tuple[Step, Any]]:
    for place, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # It may still be empty.
            yield ("cell", place), cell.cell_contents
    if not is_users_file(function.__code__.co_filename):
        return
    for name in ("__code__", "__defaults__", "__kwdefaults__"):
        yield ("attribute", name), getattr(function, name)
    names = sorted(names_in(function.__code__))
    for name in filter(function.__globals__.__contains__, names):
        value = function.__globals__[name]
        if not issubclass(type(value), ModuleType):
            yield ("global", (name,)), value
        elif is_users_module(value.__name__):
            members = filter(vars(value).__contains__, names)
            yield from ((("global", (name, member)), vars(value)[member]) for member in members)


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that a function mentions."""
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return {name for name in code.co_names if name[:2] != "__"}.union(*inner)


def methods_reached(kind: type, first: Iterable[str]) -> list[CodeType]:
    """The code of these methods, and of the class's other methods that they may call."""
    found: list[CodeType] = []
    waiting, seen = [*first], set[str]()
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            for base in kind.__mro__:
                if isinstance(method := vars(base).get(name), FunctionType):
                    found.append(method.__code__)
                    waiting += names_in(method.__code__)
    return found


def names_reached(kind: type, first: Iterable[str]) -> set[str]:
    return set[str]().union(*map(names_in, methods_reached(kind, first)))


def attributes_set_by(codes: Iterable[CodeType]) -> set[str]:
    instructions = (each for code in codes for each in dis.get_instructions(code))
    return {each.argval for each in instructions if each.opname == "STORE_ATTR"}


def _name_of(value: Any) -> str:
    """The user's own modules are left out, as a script may also be imported."""
    module = value.__name__ if isinstance(value, ModuleType) else module_of(value)
    name = getattr(value, "__qualname__", "")
    if is_users_module(module):
        return name
    package = sys.modules.get(str(module).partition(".")[0])
    return f"{module}.{name} {getattr(package, '__dict__', {}).get('__version__', '')}"


@functools.lru_cache(maxsize=4096)
def _text_of(code: CodeType) -> bytes:
    """Without its line numbers, which a comment would change."""
    constants = [
        _content_of(each) if isinstance(each, CodeType | frozenset) else repr(each)
        for each in code.co_consts
    ]
    return repr((code.co_code, code.co_names, constants)).encode()


def _content_of(value: Any) -> str:
    if type(value) is CodeType:
        content = _text_of(value)
    elif issubclass(type(value), set | frozenset):
        content = repr(sorted(map(repr, value))).encode()
    elif package_of(value) == "pandas" and hasattr(value, "to_numpy"):  # Reading fills its caches.
        parts = value, getattr(value, "index", ()), getattr(value, "columns", ())
        content = "".join(_content_of(np.asarray(part)) for part in parts).encode()
    elif type(value) is np.ndarray and not value.dtype.hasobject:
        content = repr((value.dtype.str, value.shape)).encode() + value.tobytes()
    else:
        try:
            content = pickle.dumps(value)
        except Exception:  # A connection, or a handle into a simulator: only its class shows.
            return ""
    return hashlib.sha256(content).hexdigest()
