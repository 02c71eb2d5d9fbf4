"""What an actor's copy of an agent has in place of models, libraries and the learner's lists."""

import collections
import functools
import math
import os
import pickle
import sys
from collections.abc import Iterable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.handwritten import nesting
from keras_rl_parallel.handwritten.delivery import LONGEST_WINDOW
from keras_rl_parallel.handwritten.link import ActorLink, NotInActors
from keras_rl_parallel.handwritten.parts import Opaque, Place, name_of

NAME_THE_METHOD = "Use it only in methods of the agent that you name in `learner_methods`."


class Output(np.ndarray[Any, Any]):
    """Also takes the `.numpy()` that follows a call of a Keras model."""

    def numpy(self) -> Any:
        return self.view(np.ndarray)[()]


class Absent(Opaque):
    """Stands for what only the calling process has."""

    def __init__(self, what: str, advice: str = NAME_THE_METHOD) -> None:
        self._what, self._advice = what, advice

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not name.startswith("__array"):
            raise AttributeError(name)
        raise self._refusal(f"`{name}` of " * (name[0] != "_"))

    def _refusal(self, part: str = "") -> NotInActors:
        return NotInActors(
            f"An actor cannot use {part}{self._what}, which only the calling process has. "
            f"{self._advice}"
        )

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise self._refusal()

    __getitem__ = __setitem__ = __call__


class Remote(Absent):
    """Stands for an object of TensorFlow's or Keras's. Assignments reach the real one."""

    def __init__(self, link: ActorLink, what: str, advice: str = "") -> None:
        own = f'"{what.strip("`")}.method"' if what.startswith("`") else ""
        super().__init__(
            what, advice or NAME_THE_METHOD + f" You may name its own too, as {own}." * bool(own)
        )
        self._link = link

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value
        if not name.startswith("_"):
            self._link.call("set", self, name, value, may_hold=True)


class Deferred(Opaque):
    """A module, class or function of TensorFlow's, which an actor imports only if it is used."""

    def __init__(self, link: ActorLink, pickled: bytes) -> None:
        self._link, self._pickled = link, pickled

    @functools.cached_property
    def _value(self) -> Any:
        is_new = "tensorflow" not in sys.modules
        with self._link.loading():
            value = pickle.loads(self._pickled)
        if is_new and "tensorflow" in sys.modules:
            sys.modules["tensorflow"].random.set_seed(self._link.seed)
        return value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._value, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._value(*arguments, **keywords)

    def __instancecheck__(self, value: Any) -> bool:
        return "tensorflow" in sys.modules and isinstance(value, self._value)


class Usage(NamedTuple):
    """One way in which actors call a model."""

    model: int  # Its place among the objects that both sides know.
    arguments: nesting.Layout  # The positional ones, and a dict of the others.


class ActingModel(Remote):
    """Stands for a Keras model or layer. Its first call of each form asks for a program."""

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        """The attributes and the methods of a subclass of the user's."""
        attributes, methods = state
        vars(self).update(attributes)
        vars(self).update({name: MethodType(each, self) for name, each in methods.items()})

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        link, arrays = self._link, list[Array]()
        keywords = {name: it for name, it in keywords.items() if it or name != "training"}
        usage = Usage(link.known[id(self)], nesting.split((arguments, keywords), arrays))
        link.pause_if_due()
        if usage not in link.forward:
            link.call("translate", usage, [each[:1] for each in arrays])
            link.wait_until(lambda: usage in link.forward)
            with link.loading():
                link.forward[usage](arrays)
        return link.forward[usage](arrays)

    def predict(self, x: Any, *ignored: Any, **options: Any) -> Any:
        return self(x)

    predict_on_batch = predict

    def save(self, filepath: Any, *arguments: Any, **keywords: Any) -> None:
        self._save("save", filepath, arguments, keywords)

    def save_weights(self, filepath: Any, *arguments: Any, **keywords: Any) -> None:
        self._save("save_weights", filepath, arguments, keywords)

    def summary(self, *ignored: Any, **options: Any) -> None:
        """Only the calling process has the layers to list."""

    def _save(self, method: str, path: Any, arguments: Any, keywords: Any) -> None:
        path = os.path.abspath(path)  # noqa: PTH100
        self._link.call("save", self, method, (path, *arguments), keywords, may_hold=True)


class ListSummary(NamedTuple):
    """What actors are told of a list or a deque."""

    length: int
    last_items: list[Any] | None  # None unless they are numbers or the like.
    is_emptied: bool  # Whether the learner methods ever shorten it.


class SharedList(Opaque, Sequence[Any]):
    """Stands for a list or a deque that the learner methods use. Additions go to the real one."""

    def __init__(
        self, link: ActorLink, place: Place, length: int, items: list[Any], maxlen: int | None
    ) -> None:
        self.maxlen = maxlen
        self._link, self._place, self._length = link, place, length
        self._last = collections.deque(items, min(maxlen or math.inf, max(len(items), 100)))  # type: ignore[arg-type]
        self._is_emptied = self._has_added = False

    def take(self, summary: ListSummary) -> None:
        self._is_emptied = summary.is_emptied
        is_own_window = self._has_added and (self.maxlen or math.inf) <= LONGEST_WINDOW
        self._length = len(self._last) if is_own_window else summary.length
        if summary.last_items is not None and not is_own_window:
            self._last = collections.deque(summary.last_items, max(len(summary.last_items), 100))

    def append(self, item: Any) -> None:
        self._link.call_method((*self._place, "append"), (item,), {}, {})
        self._last.append(item)
        self._has_added = True
        self._length = min(self._length + 1, self.maxlen or sys.maxsize)

    def extend(self, items: Iterable[Any]) -> None:
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        if self._is_emptied:
            raise self._refusal("as the learner methods empty it while the actor goes on")
        return self._length

    def __getitem__(self, index: Any) -> Any:
        places, first = range(len(self))[index], self._length - len(self._last)
        if isinstance(places, range):
            return [self[place] for place in places]
        if places < first:
            raise self._refusal("as it has only the length and the latest numbers")
        return self._last[places - first]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise self._refusal(f"apart from `append` and `extend`, so not by `{name}`")

    def _refusal(self, reason: str) -> NotInActors:
        return NotInActors(
            f"An actor cannot use `{name_of(self._place)}`, {reason}. {NAME_THE_METHOD}"
        )
