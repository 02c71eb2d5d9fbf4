"""Tells from a loop's code whether it was written for Gymnasium's API or for the old one."""

import dis
import functools
from types import CodeType, FrameType, FunctionType
from typing import Any

_CALLERS_LOOKED_AT = 3


def takes_five_results(caller: FrameType) -> bool:
    """By the nearest caller that unpacks the results of a `step`. Our own loops take four.

    One that only resets, such as a helper, goes by the other methods of its class.
    """
    frame: FrameType | None = caller
    for _ in range(_CALLERS_LOOKED_AT):
        if frame is None or _is_ours(frame.f_globals.get("__name__")):
            break
        count = _results_taken(frame.f_code)
        if not count and frame.f_code.co_varnames[:1] == ("self",):
            kind: Any = type(frame.f_locals.get("self"))
            count = _results_taken_in(kind)
        if count:
            return count == 5
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=256)
def _results_taken(code: CodeType) -> int:
    """Four or five, or 0 if it unpacks no results of a `step`."""
    has_stepped = False
    for each in dis.get_instructions(code):
        has_stepped |= each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval == "step"
        if has_stepped and each.opname == "UNPACK_SEQUENCE" and each.argval in (4, 5):
            return each.argval
    return 0


@functools.lru_cache(maxsize=256)
def _results_taken_in(kind: type) -> int:
    members = (
        it for base in kind.__mro__ if not _is_ours(base.__module__) for it in vars(base).values()
    )
    counts = (_results_taken(each.__code__) for each in members if isinstance(each, FunctionType))
    return next(filter(None, counts), 0)


def _is_ours(module: object) -> bool:
    return str(module).startswith("keras_rl_parallel.")
