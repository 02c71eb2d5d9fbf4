"""Keeps the plain attributes of the real agent and of the actors' copies in step.

What the calling process changes goes to every actor. What an actor changes stays its own, and the
learner methods see it as the actor that calls them has it. The exception is a schedule, such as an
epsilon that decays in `act`: all actors' moves of one add up, as they would in a single loop.
"""

import contextlib
import copy
import dataclasses
import itertools
import numbers
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.handwritten.link import ActorLink
from keras_rl_parallel.handwritten.parts import (
    LISTS,
    Place,
    attributes,
    is_kind,
    name_of,
    namespace_of,
    part_at,
    set_attribute,
)
from keras_rl_parallel.handwritten.stand_ins import ListSummary, SharedList

LARGEST_ARRAY_BYTES = 256 << 10
_MOST_ITEMS = 1000
_SCALARS = (type(None), bool, int, float, str, np.generic)
# A schedule has such a name, and only ever moves one way.
RATE_NAMES = re.compile(r"(^|_)(eps|e$|std|var|temp|tau$)|explor|noise|sigma|greed", re.IGNORECASE)
_COUNTER_NAMES = re.compile(r"step|frame|count|iter|episode|(^|_)t$", re.IGNORECASE)
_LEAST_STEPS_OF_REST = 200
_DEEPEST_FALL, _DEEPEST_FALL_IN_A_STEP = 0.45, 0.9  # As factors.
_MISSING = object()


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether it is a scalar, a small array, or a small container of scalars."""
    if isinstance(value, np.ndarray):
        return not depth and value.nbytes <= LARGEST_ARRAY_BYTES and not value.dtype.hasobject
    if type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS and depth < 2:
        items = value.values() if isinstance(value, dict) else value
        return all(is_plain(item, depth + 1) for item in items)
    return isinstance(value, _SCALARS)


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        is_alike = type(one) is type(other) and one.shape == other.shape
        return is_alike and one.tobytes() == other.tobytes()
    return one is other or bool(one == other) or (one != one and other != other)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _may_be_schedule(place: Place, value: Any) -> bool:
    names = _COUNTER_NAMES if isinstance(value, int) else RATE_NAMES
    return _is_number(value) and bool(names.search(place[-1]))


class Change(NamedTuple):
    """The real agent's value of an attribute."""

    version: int
    value: Any
    is_from_actors: bool  # It is the sum of their moves.


class Move(NamedTuple):
    """An actor's change of a schedule. With no `old` value, it is the actor's own value."""

    place: Place
    old: float | None
    new: Any


class CopyAttributes:
    """An actor's side."""

    def __init__(
        self, agent: Any, link: ActorLink, watched: Collection[str], ignored: Collection[Place]
    ) -> None:
        """`watched` are the names that the learner methods use."""
        self._agent, self._link, self._watched = agent, link, watched
        self._ignored = {*ignored}
        self._seen = {place: copy.deepcopy(it) for place, it in self._attributes() if is_plain(it)}
        self._first = {place: id(it) for place, it in self._attributes()}
        self._versions: dict[Place, int] = {}
        self._changed: set[Place] = set()
        self._no_schedules: set[Place] = set()
        self._is_rising: dict[Place, bool] = {}
        self._unsent: dict[Place, float] = {}  # Where each schedule was before its unsent moves.
        self._episodes = 0  # That had ended when it last sent its own values.
        self._looked_at = 0  # By this actor's steps.

    def exchange(self) -> None:
        self._look(self._attributes())
        self._looked_at = self._link.own_steps
        self._send_counts([place for place in self._unsent if place[-1] not in self._watched])
        if rates := [place for place in self._unsent if not isinstance(self._seen[place], int)]:
            self._link.call("moves", [*map(self._take_move, rates)])
        if self._watched and self._episodes < self._link.episodes_ended:
            self._episodes = self._link.episodes_ended
            own = {place: self._seen.get(place) for place in self._changed - self._schedules}
            moves = [
                Move(p, None, it)
                for p, it in own.items()
                if isinstance(it, (*_SCALARS[1:], np.ndarray))
            ]
            self._link.call("moves", moves)
        for place, change in self._link.update.attributes.items():
            is_own = change.is_from_actors and (
                place in self._no_schedules or place in self._unsent
            )
            if self._versions.get(place) != change.version and not is_own:
                self._versions[place] = change.version
                with contextlib.suppress(LookupError, AttributeError, TypeError):
                    self._take(place, change.value)

    def own_values(self) -> dict[Place, Any]:
        """What this actor has set that the learner methods may read."""
        watched = [(p, it) for p, it in self._attributes() if p[-1] in self._watched]
        self._look(watched)
        self._send_counts([*self._unsent])
        own = self._own_places()
        return {place: value for place, value in watched if place in own}

    @property
    def _schedules(self) -> set[Place]:
        return self._is_rising.keys() - self._no_schedules

    def _own_places(self) -> set[Place]:
        """Only in a second episode does a count of all steps differ from that of an episode's."""
        is_settled = self._link.has_begun_again
        return self._changed - {
            p for p in self._schedules if is_settled or not isinstance(self._seen[p], int)
        }

    def _send_counts(self, places: list[Place]) -> None:
        """One that the learner methods use goes with their calls, so they see each value once."""
        counts = [place for place in places if isinstance(self._seen[place], int)]
        if counts and self._link.has_begun_again:
            self._link.call("counts", [*map(self._take_move, counts)], may_hold=True)

    def _take_move(self, place: Place) -> Move:
        old = self._unsent.pop(place)
        return Move(place, None if place in self._no_schedules else old, self._seen[place])

    def _attributes(self) -> list[tuple[Place, Any]]:
        found = attributes(self._agent, self._link.envs)
        return [(place, value) for place, value in found if place not in self._ignored]

    def _look(self, found: list[tuple[Place, Any]]) -> None:
        for place, value in found:
            old = self._seen.get(place, _MISSING)
            if not is_plain(value):
                if id(value) != self._first.get(place) and not callable(value):
                    self._changed.add(place)
            elif not _is_same(old, value):
                self._changed.add(place)
                self._seen[place] = copy.deepcopy(value)
                self._note_move(place, old, value)

    def _note_move(self, place: Place, old: Any, new: Any) -> None:
        is_counter = isinstance(new, int)
        if not (_is_number(old) and _may_be_schedule(place, new)):
            self._unsent.pop(place, None)
            self._no_schedules |= {place} if _is_number(old) else set()
            return
        is_steady = self._is_rising.setdefault(place, is_counter or new > old) == (new > old)
        # A jump is no decay, but something like an epsilon that is switched off for a test.
        least = (
            old
            * _DEEPEST_FALL
            * _DEEPEST_FALL_IN_A_STEP ** (self._link.own_steps - self._looked_at)
        )
        if not (is_steady and new > max(0, least)):
            self._no_schedules.add(place)
        if is_counter and place in self._no_schedules:
            self._unsent.pop(place, None)
        else:
            self._unsent.setdefault(place, old)

    def _take(self, place: Place, value: Any) -> None:
        present: Any = namespace_of(part_at(self._agent, place[:-1])).get(place[-1])
        if isinstance(value, ListSummary):
            if not isinstance(present, SharedList):
                present = SharedList(self._link, place, 0, [], None)
            present.take(value)
            value = present
        elif is_kind(present, "Variable"):
            present.assign(value)
            return
        set_attribute(self._agent, place, value)
        self._seen[place], self._first[place] = (
            copy.deepcopy(value) if is_plain(value) else None,
            id(value),
        )


@dataclasses.dataclass
class _Schedule:
    """A rate that actors move. Their sum may pass a limit at which each would have stopped."""

    furthest: float  # That an actor has itself moved it to.
    is_rising: bool
    moved_at: int
    longest_rest: int


class RealAttributes:
    """The calling process's side.

    Attributes:
        changes: Of all attributes that have changed during the run, or before it was resumed.
        adopted: The places at which the agent has an actor's own value.
    """

    def __init__(
        self, agent: Any, envs: list[Any], watched: Collection[str], ignored: Collection[Place]
    ) -> None:
        self.changes: dict[Place, Change] = {}
        self.adopted: set[Place] = set()
        self._agent, self._envs, self._watched, self._ignored = agent, envs, watched, ignored
        self._emptied: set[Place] = set()
        self._schedules: dict[Place, _Schedule] = {}
        self._versions = itertools.count()
        self._seen = dict(self._values())
        self._lengths = self._list_lengths()

    def attributes(self) -> list[tuple[Place, Any]]:
        found = attributes(self._agent, self._envs)
        return [(place, value) for place, value in found if place not in self._ignored]

    def latest_values(self) -> dict[Place, Any]:
        """Of the attributes that have changed, as of the last look."""
        return {place: self._seen[place] for place in [*self.changes, *self.adopted]}

    def look(self) -> None:
        """Record what has changed since the last look."""
        found = [
            (p, it) for p, it in self._values() if not _is_same(self._seen.get(p, _MISSING), it)
        ]
        for place, value in found:
            self._schedules.pop(place, None)
            self._record(place, value, is_from_actors=False)

    def take_moves(self, moves: list[Move], step: int) -> None:
        self.look()
        for place, old, new in moves:
            value: Any = self._seen.get(place)
            if old is None or not _is_number(value):
                if not self._is_learners(place):
                    self._adopt(place, new)
                continue
            if isinstance(new, int):
                value += new - old
            else:
                value = value + new - old if new > old else value * new / old
                known = self._schedules.setdefault(place, _Schedule(new, new > old, step, step))
                known.furthest = (max if known.is_rising else min)(known.furthest, new)
                known.longest_rest = max(known.longest_rest, step - known.moved_at)
                known.moved_at = step
            self._set(place, value)

    def settle(self, step: int) -> None:
        """A schedule at rest has passed its limit, and goes back to where an actor had it."""
        for place, known in [*self._schedules.items()]:
            if step - known.moved_at > max(_LEAST_STEPS_OF_REST, 4 * known.longest_rest):
                self._set(place, self._schedules.pop(place).furthest)

    @contextlib.contextmanager
    def as_in_actor(self, own_values: dict[Place, Any]) -> Iterator[None]:
        """For one call of a learner method."""
        own_values = {
            place: value
            for place, value in own_values.items()
            if not (_is_number(value) and RATE_NAMES.search(place[-1]) and self._is_learners(place))
        }
        owners = {place: namespace_of(part_at(self._agent, place[:-1])) for place in own_values}
        earlier = {place: owners[place].get(place[-1], _MISSING) for place in own_values}
        for place, value in own_values.items():
            owners[place][place[-1]] = value
        yield
        for place, value in own_values.items():
            now = owners[place].pop(place[-1], None)
            is_set = now is not value and now is not None
            if is_set and not _may_be_schedule(place, now):
                raise EnvError(
                    f"Both the loop and a learner method set `{name_of(place)}`, so the actors' "
                    "values would get mixed up. Pass it to the method as an argument, or name "
                    "every method that sets it in `learner_methods`."
                )
            if (kept := now if is_set else earlier[place]) is not _MISSING:
                owners[place][place[-1]] = kept
        lengths, self._lengths = self._lengths, self._list_lengths(self._lengths)
        self._emptied |= {place for place, n in self._lengths.items() if n < lengths[place]}

    def _adopt(self, place: Place, value: Any) -> None:
        """The agent keeps an actor's own value, such as a running mean. No other actor gets it."""
        with contextlib.suppress(LookupError, AttributeError, TypeError):
            set_attribute(self._agent, place, value)
            self._schedules.pop(place, None)
            self._seen[place] = copy.deepcopy(value)
            self.adopted.add(place)

    def _is_learners(self, place: Place) -> bool:
        return place in self.changes and not self.changes[place].is_from_actors

    def _set(self, place: Place, value: Any) -> None:
        set_attribute(self._agent, place, value)
        self._record(place, value, is_from_actors=True)

    def _record(self, place: Place, value: Any, *, is_from_actors: bool) -> None:
        self._seen[place] = value
        self.changes[place] = Change(next(self._versions), value, is_from_actors)

    def _list_lengths(self, places: Collection[Place] | None = None) -> dict[Place, int]:
        found = (
            self.attributes() if places is None else [(p, part_at(self._agent, p)) for p in places]
        )
        return {p: len(it) for p, it in found if isinstance(it, LISTS) and p[-1] in self._watched}

    def _values(self) -> Iterator[tuple[Place, Any]]:
        """As actors would get them."""
        for place, value in self.attributes():
            if isinstance(value, _SCALARS):
                yield place, value
            elif place[-1] not in self._watched:
                continue
            elif isinstance(value, LISTS):
                has_scalars = bool(value) and isinstance(value[-1], _SCALARS)
                last = [*itertools.islice(reversed(value), _MOST_ITEMS * has_scalars)][::-1]
                is_whole = (has_scalars or not value) and is_plain(last, 1)
                yield (
                    place,
                    ListSummary(len(value), last if is_whole else None, place in self._emptied),
                )
            elif is_plain(value):
                yield place, copy.deepcopy(value)
            elif is_kind(value, "Variable"):
                yield place, np.asarray(value.numpy())
