"""Shares a rate that the user's loop keeps in a variable, such as a local or a global `epsilon`.

For the length of a run the agent holds a dict of such rates, whose items are shared like any
attribute. Around each exchange, an actor copies the variables into that dict and back.
"""

import contextlib
import ctypes
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType, FunctionType
from typing import Any

from keras_rl_parallel.handwritten.code_reach import variables_updated_by
from keras_rl_parallel.handwritten.link import ActorLink
from keras_rl_parallel.handwritten.sharing import RATE_NAMES

_HOLDER = "loop_variables"

# By a variable's name, the functions that have it as a local, and the modules as a global.
Scopes = Mapping[str, set[str]]


def decayed_variables(functions: Iterable[FunctionType]) -> Scopes:
    """Those that are named like a rate, and are computed from their own last value."""
    found: dict[str, set[str]] = {}
    for function in functions:
        code = function.__code__
        for name in filter(RATE_NAMES.search, variables_updated_by(code)):
            is_local = name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
            scope = code.co_qualname if is_local else function.__globals__["__name__"]
            found.setdefault(name, set()).add(scope)
    return found


@contextlib.contextmanager
def held_by(agent: Any, scopes: Scopes) -> Iterator[None]:
    if not scopes:
        yield
        return
    vars(agent)[_HOLDER] = dict.fromkeys(scopes)
    try:
        yield
    finally:
        del vars(agent)[_HOLDER]


def run_sharing(
    scopes: Scopes, loop: Callable[[Any, ActorLink], None], agent: Any, link: ActorLink
) -> None:
    """Run the loop in an actor."""
    shared, begun = vars(agent).get(_HOLDER, {}), set[str]()

    def read() -> None:
        for name, _, namespace in _live_variables(scopes):
            # A loop's first value does not count once another actor or an earlier run has one.
            if name in begun or shared[name] is None:
                shared[name] = namespace[name]
            begun.add(name)

    def write() -> None:
        for name, frame, namespace in _live_variables(scopes):
            namespace[name] = shared[name]
            if sys.version_info < (3, 13):  # There, `f_locals` is a copy.
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))

    if scopes:
        link.observers[:] = [read, *link.observers, write]
    loop(agent, link)


def _live_variables(scopes: Scopes) -> Iterator[tuple[str, FrameType, dict[str, Any]]]:
    """Each that holds a number, in the innermost of the calling frames that has it."""
    missing, frame = dict(scopes), inspect.currentframe()
    while missing and frame and (frame := frame.f_back):
        for name, scope in [*missing.items()]:
            is_local = frame.f_code.co_qualname in scope
            if is_local or frame.f_globals.get("__name__") in scope:
                own = frame.f_locals  # Reading it brings the copy up to date.
                namespace = own if is_local else frame.f_globals
                if isinstance(namespace.get(name), int | float):
                    del missing[name]
                    yield name, frame, namespace
