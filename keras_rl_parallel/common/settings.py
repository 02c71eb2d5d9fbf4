"""Dataclass fields that carry their own check and help text.

The same fields validate arguments, make the command line's flags and fill the docs' tables.
"""

import dataclasses
import difflib
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_rl_parallel.common import limits

_FEW_INPUTS = 1000  # For counting the weights of a first layer, before the env is known.


@dataclasses.dataclass(frozen=True)
class Rule:
    """What a value must be. `convert` returns its plain form, or raises Type- or ValueError."""

    expected: str
    convert: Callable[[Any], Any]

    def check(self, name: str, value: Any) -> Any:
        try:
            return self.convert(value)
        except (TypeError, ValueError, OverflowError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(
                f"Expected `{name}` to be {self.expected}. Received: {name}={value!r:.300}"
            ) from None

    def or_(self, *words: str | None) -> "Rule":
        """This rule, or one of a few special values such as "auto"."""

        def convert(value: Any) -> Any:
            if (value is None or isinstance(value, str)) and value in words:
                return value
            try:
                return self.convert(value)
            except TypeError:
                if isinstance(value, str) and any(words):
                    raise ValueError from None  # The right type, but not one of the words.
                raise

        return Rule(" or ".join([self.expected, *map(repr, words)]), convert)


def whole(minimum: int, maximum: int | None = None) -> Rule:
    """The rule for a whole number in a range."""

    def convert(value: Any) -> int:
        # 1e5 is how many people write a step count.
        if not minimum <= _real(value) <= (maximum or math.inf) or value != int(value):
            raise ValueError
        return int(value)

    span = f"from {minimum} to {maximum:,}" if maximum else f"of at least {minimum}"
    return Rule(f"a whole number {span}", convert)


def number(expected: str, holds: Callable[[float], bool]) -> Rule:
    def convert(value: Any) -> float:
        if not holds(_real(value)):
            raise ValueError
        return float(value)

    return Rule(expected, convert)


def one_of(*choices: Any) -> Rule:
    """The rule for one of a few values."""

    def convert(value: Any) -> Any:
        return choices[choices.index(value)]

    return Rule(" or ".join(map(repr, choices)), convert)


def _real(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError
    if not math.isfinite(value):
        raise ValueError
    return float(value)


def _flag(value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError
    return bool(value)


def _path(value: Any) -> str:
    path = os.fsdecode(value)
    if not path or "\0" in path:
        raise ValueError
    return path


def _paths(value: Any) -> tuple[str, ...]:
    return tuple(map(_path, [value] if isinstance(value, str | os.PathLike) else value))


def _sizes(value: Any) -> tuple[int, ...]:
    given = [value] if isinstance(value, numbers.Real | str) else value
    sizes = tuple(map(whole(1).convert, itertools.islice(given, limits.MOST_LAYERS + 1)))
    weights = sum(a * b for a, b in itertools.pairwise((_FEW_INPUTS, *sizes)))
    if len(sizes) > limits.MOST_LAYERS or weights > limits.MOST_HIDDEN_WEIGHTS:
        raise ValueError
    return sizes


FLAG = Rule("True or False", _flag)
PATH = Rule("a path", _path)
PATHS = Rule("a list of paths", _paths)
SIZES = Rule(
    f"a list of layer sizes, such as (128, 128), with at most {limits.MOST_LAYERS} layers and "
    f"{limits.MOST_HIDDEN_WEIGHTS:,} weights",
    _sizes,
)
NUMBER = number("a number", lambda value: True)
POSITIVE = number("a number above 0", lambda value: value > 0)
NOT_NEGATIVE = number("a number of at least 0", lambda value: value >= 0)
FRACTION = number("a number from 0 to 1", lambda value: 0 <= value <= 1)


def setting(default: Any, rule: Rule, help: str) -> Any:
    """A field of a config. The rule checks its value, and the help is that of its flag."""
    return dataclasses.field(default=default, metadata={"rule": rule, "help": help})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Base of dataclasses whose fields are made by `setting`."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = field.metadata["rule"].check(field.name, getattr(self, field.name))
            object.__setattr__(self, field.name, value)

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.names()}


def given_or(value: int | str | None, automatic: int) -> int:
    """The number that a setting has, or else what "auto" or None stands for."""
    return value if isinstance(value, int) else automatic


def as_path(path: Any) -> Path:
    return Path(PATH.check("path", path)).expanduser()


def refuse_unknown(
    given: Iterable[str], known: Iterable[str], owner: str, hints: Mapping[str, str]
) -> None:
    """Raise a TypeError, with the likely intention, for the first name that is not known."""
    names = list(known)
    for name in given:
        if name not in names:
            close = difflib.get_close_matches(name, names, n=1)
            guess = f"Did you mean `{close[0]}`?" if close else f"It takes: {', '.join(names)}."
            raise TypeError(f"{owner} has no setting `{name}`. {hints.get(name, guess)}")
