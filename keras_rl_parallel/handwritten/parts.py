"""Finds what a user's agent is made of. Each part has a place: the keys that lead to it."""

import argparse
import collections
import itertools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from keras_rl_parallel.envs.object_graph import package_of

Place = tuple[Any, ...]

LISTS = (list, collections.deque)
TENSORFLOW_PACKAGES = frozenset(("tensorflow", "keras", "tf_keras", "tensorflow_probability"))
_LIBRARIES = {
    *sys.stdlib_module_names,
    *TENSORFLOW_PACKAGES,
    *("numpy", "scipy", "pandas", "matplotlib", "tqdm", "gym", "gymnasium", "keras_rl_parallel"),
}
_CONTAINERS = (list, tuple, collections.deque, Mapping)
_DEEPEST = 6
_ITEMS_LOOKED_AT = 32  # A container whose first items hold no model is taken for data.


def is_of_tensorflow(kind: type) -> bool:
    """Whether a class is TensorFlow's or Keras's, or derives from one. It imports neither."""
    return any(package_of(base) in TENSORFLOW_PACKAGES for base in kind.__mro__)


def is_kind(value: Any, *names: str) -> bool:
    """Whether it is of one of TensorFlow's or Keras's classes of these names."""
    bases = type(value).__mro__
    return any(b.__name__ in names and package_of(b) in TENSORFLOW_PACKAGES for b in bases)


class Opaque:
    """A base for our own objects within an agent, whose attributes are no part of it."""


def attributes(agent: Any, envs: Iterable[Any] = ()) -> Iterator[tuple[Place, Any]]:
    """The attributes of the agent and of the objects that it holds, apart from `envs`.

    The items of a small dict count as attributes, in place of the dict itself.
    """
    seen = {id(agent), *map(id, envs)}
    waiting = collections.deque[tuple[Place, Any]]([((), agent)])
    while waiting:
        place, owner = waiting.popleft()
        for name, value in _members(owner).items():
            if not is_record(value):
                yield (*place, name), value
            has_members = is_open(value) or is_record(value) or _is_users_layer(value)
            if len(place) < _DEEPEST and id(value) not in seen and has_members:
                seen.add(id(value))
                waiting.append(((*place, name), value))


def is_record(value: Any) -> bool:
    """Whether it is a small dict of names, such as one of settings or of an episode's lists."""
    is_small = type(value) is dict and 0 < len(value) <= _ITEMS_LOOKED_AT
    return is_small and all(isinstance(key, str) and key.isidentifier() for key in value)


def namespace_of(owner: Any) -> dict[str, Any]:
    return owner if isinstance(owner, dict) else vars(owner)


def public_floats(layer: Any) -> dict[str, float]:
    """Such as a temperature that its `call` reads."""
    members = vars(layer).items()
    return {name: it for name, it in members if isinstance(it, float) and name[0] != "_"}


def _members(owner: Any) -> dict[str, Any]:
    if isinstance(owner, dict):
        return dict(owner)
    if _is_users_layer(owner):
        return public_floats(owner)
    return _lists_of_class(type(owner)) | vars(owner)


def _lists_of_class(kind: type) -> dict[str, Any]:
    members = (pair for base in kind.__mro__[-2::-1] for pair in vars(base).items())
    return {name: it for name, it in members if type(it) in LISTS and name[:2] != "__"}


def _is_users_layer(value: Any) -> bool:
    return package_of(value) not in _LIBRARIES and is_kind(value, "Layer")


def keras_parts(agent: Any) -> dict[Place, Any]:
    """Its layers, models, optimizers and loose variables, each at the first place that has it."""
    found: dict[int, tuple[Place, Any]] = {}
    for place, part in _keras_parts(agent, (), set()):
        found.setdefault(id(part), (place, part))
    return dict(found.values())


def _keras_parts(value: Any, place: Place, seen: set[int]) -> Iterator[tuple[Place, Any]]:
    if is_kind(value, "Layer", "BaseOptimizer", "Variable"):
        yield place, value
        return
    if id(value) in seen or len(place) > _DEEPEST:
        return
    seen.add(id(value))
    if isinstance(value, _CONTAINERS):
        items = iter(value.items() if isinstance(value, Mapping) else enumerate(value))
        first = itertools.islice(items, _ITEMS_LOOKED_AT)
        found = [each for key, item in first for each in _keras_parts(item, (*place, key), seen)]
        yield from found
    else:
        items = iter(getattr(value, "__dict__", {}).items())
        found = [value] if not place or is_open(value) else []
    for key, item in items if found else ():
        yield from _keras_parts(item, (*place, key), seen)


def is_open(value: Any) -> bool:
    """Whether it is an object of the user's, or a policy or the like of a drop-in class."""
    kind = type(value)
    if kind in (types.SimpleNamespace, argparse.Namespace):
        return True
    is_library = package_of(kind) in _LIBRARIES and ".compat." not in kind.__module__
    if is_library or not kind.__dictoffset__ or isinstance(value, (type, Opaque, *_CONTAINERS)):
        return False
    return not is_of_tensorflow(kind)


def part_at(agent: Any, place: Place) -> Any:
    """Raises LookupError or AttributeError if the agent has none there."""
    for key in place:
        is_item = isinstance(agent, Mapping) or not isinstance(key, str)
        agent = agent[key] if is_item else getattr(agent, key)
    return agent


def set_attribute(agent: Any, place: Place, value: Any) -> None:
    namespace_of(part_at(agent, place[:-1]))[place[-1]] = value


def name_of(place: Place) -> str:
    return ".".join(map(str, place))
