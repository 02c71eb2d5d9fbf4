"""What tells one env from another, so that a stored score is used only for the env that earned it.

Equal identities mean the same task. Unequal ones only raise a doubt: an env may hold a time or a
process number, and an edit may change nothing that matters.
"""

import hashlib
import os
from collections.abc import Iterable
from pathlib import PurePath
from types import CodeType
from typing import Any, NamedTuple

from keras_rl_parallel.envs.object_graph import Node, Route, is_env, label, walk

_before_stepping: dict[str, str] = {}  # From a digest to the one that the same env had at first.


class EnvIdentity(NamedTuple):
    """What an env is known by."""

    kind: str  # The id, or the name of the env's class.
    arguments: str  # A digest of what a partial, a closure or a registration passes, but for paths.
    digest: str  # Of everything: those, the attributes and the user's code.


def identify(recipe: Any, kind: str, probe_digest: str) -> EnvIdentity:
    """`recipe` is what makes the env, and `probe_digest` is of a copy that it has just made."""
    nodes = walk(recipe)
    digest = _digest(nodes, probe_digest)
    return EnvIdentity(kind, _digest(_arguments_among(nodes)), _before_stepping.get(digest, digest))


def note_stepped(before: str, after: str) -> None:
    """Stepping changes an env that runs in this process, but not its task."""
    if before != after:
        _before_stepping[after] = before


def digest_of(env: Any) -> str:
    return _digest(walk(env))


def _digest(nodes: Iterable[Node], start: str = "") -> str:
    digest = hashlib.sha256(start.encode())
    for node in nodes:
        digest.update(ascii((node.route, label(node))).encode())
    return digest.hexdigest()[:16]


def _arguments_among(nodes: list[Node]) -> Iterable[Node]:
    parents: set[Route] = {()}
    for node in nodes:
        value, is_code = node.value, node.route[-1:] and node.route[-1][0] in ("global", "type")
        is_path = issubclass(type(value), PurePath) or (type(value) is str and os.sep in value)
        is_env_or_code = issubclass(type(value), type | CodeType) or (
            not node.is_leaf and is_env(value)
        )
        if node.route[:-1] not in parents or is_code or is_path or is_env_or_code:
            parents.discard(node.route)
        else:
            parents.add(node.route)
            if node.is_leaf and value is not None:
                yield node
