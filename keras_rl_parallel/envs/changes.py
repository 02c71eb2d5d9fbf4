"""Finds how an env differs from a copy or from its earlier self, and carries that to copies."""

import collections
import contextlib
import functools
import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.common import pickling
from keras_rl_parallel.envs.object_graph import (
    Route,
    attributes_set_by,
    find,
    is_env,
    is_generator,
    label,
    methods_reached,
    namespace_of,
    walk,
)

_FILLED_IN_PLACE = (list, dict, set, collections.deque, np.ndarray)


class Change(NamedTuple):
    routes: tuple[Route, ...]  # All that lead to the value.
    pickled: bytes | None  # None if the value was deleted.


class EnvSnapshot:
    """An env's values at one moment."""

    def __init__(self, root: Any) -> None:
        self.nodes = {node.route: node for node in walk(root)}
        self._labels = {route: label(node) for route, node in self.nodes.items()}

    def differences_from(self, other: "EnvSnapshot") -> list[Route]:
        """The outermost routes at which they differ. Random generators are each copy's own."""
        found: dict[Route, None] = {}
        for route in self._labels | other._labels if self._labels != other._labels else ():
            is_own = route in self.nodes and is_generator(self.nodes[route].value)
            is_inner = any(route[:depth] in found for depth in range(len(route)))
            if self._labels.get(route) != other._labels.get(route) and not is_inner:
                found |= {} if is_own else {route: None}
        return list(found)

    def is_bookkeeping(self, route: Route, earlier: "EnvSnapshot") -> bool:
        """Whether a difference leaves the task as it is: an episode's state, or a global log."""
        owners = [depth for depth in range(len(route)) if is_env(self.nodes[route[:depth]].value)]
        if owners and all(kind != "global" for kind, _ in route[owners[-1] :]):
            kind, name = route[owners[-1]]
            env_class: Any = type(self.nodes[route[: owners[-1]]].value)
            return kind == "attribute" and name in _episode_state(env_class)
        now, before = self.nodes.get(route), earlier.nodes.get(route)
        is_same_list = now and before and now.value is before.value and type(now.value) is list
        return bool(is_same_list) and any(kind == "global" for kind, _ in route)

    def change_at(self, route: Route, earlier: "EnvSnapshot") -> Change:
        """Raises whatever pickling the value does."""
        if route not in self.nodes:
            return Change((route,), None)
        value, before = self.nodes[route].value, earlier.nodes.get(route)
        is_filled = before and before.value is value and isinstance(value, _FILLED_IN_PLACE)
        while route and isinstance(self.nodes[route[:-1]].value, tuple) and not is_filled:
            route = route[:-1]
        aliases = [node.route for node in self.nodes.values() if node.first_route == route]
        return Change(tuple(aliases or [route]), pickling.dumps(self.nodes[route].value))


@functools.cache
def _episode_state(env_class: type) -> set[str]:
    return attributes_set_by(methods_reached(env_class, ["reset", "step", "render"]))


def name_of(route: Route) -> str:
    """As the user would write its end."""
    kind, key = route[-1]
    return (
        f"{name_of(route[:-1])}[{key!r}]"
        if kind == "item" and route[:-1]
        else (".".join(key) if kind == "global" else str(key))
    )


def merged(earlier: Iterable[Change], later: Iterable[Change]) -> tuple[Change, ...]:
    """Both in one, without those that a later one overrides."""
    changes: dict[Route, Change] = {}
    for change in [*earlier, *later]:
        changes.pop(change.routes[0], None)
        changes[change.routes[0]] = change
    return tuple(changes.values())


def apply(root: Any, changes: Iterable[Change]) -> None:
    """A route that this copy lacks, or that cannot be set, is passed over."""
    for routes, pickled in changes:
        value = pickled and pickle.loads(pickled)
        for route in filter(None, routes):
            with contextlib.suppress(LookupError, AttributeError, TypeError):
                if pickled is None or not _fill(root, route, value):
                    _put(find(root, route[:-1]), *route[-1], [] if pickled is None else [value])


def _fill(root: Any, route: Route, value: Any) -> bool:
    """Change a container in place, so that whatever else holds it sees that."""
    try:
        old = find(root, route)
    except (LookupError, AttributeError):
        return False
    if old is value or type(old) is not type(value) or not isinstance(old, _FILLED_IN_PLACE):
        return old is value
    if isinstance(old, np.ndarray):
        if fits := (old.shape, old.dtype) == (value.shape, value.dtype) and old.flags.writeable:
            old[...] = value
        return fits
    old.clear()
    (old.update if isinstance(old, dict | set) else old.extend)(value)
    return True


def _put(parent: Any, kind: str, key: Any, values: list[Any]) -> None:
    """Set a part to the one of `values`, or with none, delete it."""
    if kind == "global":
        parent, kind, key = namespace_of(parent, key), "item", key[-1]
    if kind == "owner":
        parent, kind = parent.__self__, "attribute"
    if kind == "cell":
        parent, kind, key = parent.__closure__[key], "attribute", "cell_contents"
    if kind == "item":
        parent.__setitem__(key, *values) if values else parent.__delitem__(key)
    elif kind == "attribute":
        owner: Any = type if isinstance(parent, type) else object
        (owner.__setattr__ if values else owner.__delattr__)(parent, key, *values)
