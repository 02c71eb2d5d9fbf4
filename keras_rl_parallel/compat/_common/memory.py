"""The replay as the older classes show it: a sequence of the latest transitions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.randomness import draw_seed
from keras_rl_parallel.common.settings import whole
from keras_rl_parallel.compat._common.old_env import OldApiEnv
from keras_rl_parallel.envs.actions import BoxActions, DiscreteActions
from keras_rl_parallel.envs.observations import ArraySpec, NestedSpec, ObservationSpec
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.handwritten.link import ActorLink, Step, separate_steps
from keras_rl_parallel.handwritten.parts import Opaque
from keras_rl_parallel.replay.buffers import ReplayBuffer
from keras_rl_parallel.replay.storage import Storage

Transition = tuple[Any, Any, float, Any, bool]

_ROWS_PER_STEP = 2
_UNBOUNDED_SIZE = 1_000_000
_MOST_UNSTORED = 256


class TransitionMemory(Opaque, Sequence[Transition]):
    """Holds `(state, action, reward, next_state, done)`, like a `deque` with a `maxlen`.

    In an actor it only passes steps on, and its length is that of the run's replay.
    """

    def __init__(self, maxlen: int | None, transitions: Iterable[Transition] = ()) -> None:
        self.maxlen = _UNBOUNDED_SIZE if maxlen is None else whole(1).check("maxlen", maxlen)
        self.link: ActorLink | None = None
        self.env: OldApiEnv | None = None  # Knows which ends are time limits.
        self.shows_batches = False  # Whether a state is read back with a leading axis of 1.
        self.spaces: Spaces | None = None
        self._before_clearing: Callable[[], None] | None = None  # Runs updates that are due.
        self._replay: ReplayBuffer | None = None
        self._unstored: list[Step] = []
        self._length_at_step_0 = 0
        self.extend(transitions)

    def append(self, transition: Transition) -> None:
        if not isinstance(transition, tuple | list) or len(transition) != 5:
            raise TypeError(
                f"Expected (state, action, reward, next_state, done). Received: {transition!r:.200}"
            )
        was_cut, info = (self.env.was_cut, self.env.last_info) if self.env else (False, None)
        self.add(*transition, was_cut=was_cut, info=info)

    def extend(self, transitions: Iterable[Transition]) -> None:
        for transition in transitions:
            self.append(transition)

    def clear(self) -> None:
        if self.link:
            raise RuntimeError("An actor cannot clear the memory, which all actors share.")
        if self._before_clearing:
            self._before_clearing()
        self._replay, self._unstored = None, []

    def add(
        self,
        state: Any,
        action: Any,
        reward: Any,
        next_state: Any,
        done: Any,
        *,
        was_cut: bool = False,
        info: Any = None,
    ) -> None:
        if self.spaces is None:
            self.spaces = spaces_like(state, action)
        step = self._checked(state, action, reward, next_state, bool(done) and not was_cut)
        if self.link:
            self.link.store(step, is_last=bool(done), info=info)
            return
        self._unstored.append(step)
        if len(self._unstored) >= min(_MOST_UNSTORED, self.maxlen):
            self._store()

    def expect(self, spaces: Spaces) -> None:
        """Hold steps of these spaces from now on, and check those that are here against them."""
        if spaces != self.spaces:
            earlier, self.spaces = self.spaces, spaces
            try:
                steps = [self._checked(*step) for step in self._steps(earlier)]
            except ValueError:
                self.spaces = earlier
                raise
            self._replay, self._unstored = None, steps

    @property
    def replay(self) -> ReplayBuffer:
        self._store()
        assert self._replay is not None
        return self._replay

    def state_for_actor(self, steps: int) -> dict[str, Any]:
        """Of an empty twin, for a run that has taken so many steps."""
        emptied: dict[str, Any] = {"_replay": None, "_unstored": [], "env": None}
        return self.__getstate__() | emptied | {"_length_at_step_0": len(self) - steps}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_before_clearing": None}

    def __len__(self) -> int:
        if self.link:
            return min(self.maxlen, self._length_at_step_0 + self.link.step)
        return min(self.maxlen, self._stored + len(self._unstored))

    @overload
    def __getitem__(self, index: int) -> Transition: ...
    @overload
    def __getitem__(self, index: slice) -> list[Transition]: ...
    def __getitem__(self, index: int | slice) -> Transition | list[Transition]:
        if self.link:
            raise RuntimeError(
                "An actor cannot read the memory, which is in the calling process. Leave the "
                "learning to the inherited `replay`."
            )
        places = range(len(self))[index]
        return self.at_places(places) if isinstance(places, range) else self.at_places([places])[0]

    def at_places(self, places: Iterable[int]) -> list[Transition]:
        storage, order = self.replay.storage, range(len(self))
        serials = storage.oldest + _ROWS_PER_STEP * np.array([order[n] for n in places], int)
        return self.at_rows(serials % storage.capacity)

    def at_rows(self, rows: Array) -> list[Transition]:
        def shown(state: Any) -> Any:
            lacks_axis = isinstance(state, np.ndarray) and state.shape[:1] != (1,)
            return state[None] if self.shows_batches and lacks_axis else state

        assert self.spaces is not None and self._replay is not None
        steps = _transitions(self._replay.storage, self.spaces, rows)
        return [(shown(state), a, r, shown(after), done) for state, a, r, after, done in steps]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} with {len(self):,} of {self.maxlen:,} transitions>"

    def _new_replay(self, storage: Storage, rng: np.random.Generator) -> ReplayBuffer:
        return ReplayBuffer(storage, rng)

    @property
    def _stored(self) -> int:
        storage = self._replay and self._replay.storage
        return (storage.written - storage.oldest) // _ROWS_PER_STEP if storage else 0

    def _steps(self, spaces: Spaces | None) -> list[Any]:
        if self._replay is None or spaces is None:
            return list(self._unstored)
        storage = self._replay.storage
        serials = np.arange(storage.oldest, storage.written, _ROWS_PER_STEP)
        return [*_transitions(storage, spaces, serials % storage.capacity), *self._unstored]

    def _store(self) -> None:
        if self._replay is None:
            assert self.spaces is not None
            # Updates apply gamma themselves, as users change it at any time.
            storage = Storage(self.spaces, _ROWS_PER_STEP * self.maxlen, n_step=1, gamma=1)
            self._replay = self._new_replay(storage, np.random.default_rng(seed_from_globals()))
        if self._unstored:
            self._replay.add(separate_steps(self._unstored[-self.maxlen :]))
            self._unstored = []

    def _checked(self, state: Any, action: Any, reward: Any, following: Any, end: bool) -> Step:
        assert self.spaces is not None
        spec, actions = self.spaces.observation, self.spaces.action
        try:
            state, following = spec.convert(state).copy(), spec.convert(following).copy()
        except ValueError as error:
            raise ValueError(f"A state to be remembered {error}.") from None
        if np.size(reward) != 1 or not np.isfinite(reward).all():
            raise ValueError(f"Expected the reward to be one finite number. Received: {reward!r}")
        if isinstance(actions, DiscreteActions):
            if np.size(action) != 1 or np.ravel(action)[0].item() not in range(actions.size):
                raise ValueError(
                    f"Expected the action to be the index of a Q-value, from 0 to "
                    f"{actions.size - 1}. Received: {action!r:.100}. Remember what `act` returned, "
                    "whatever the env is sent."
                )
            action = int(np.ravel(action)[0])
        else:
            action = np.array(action, np.float32).reshape(actions.size)
        return Step(state, action, float(np.ravel(reward)[0]), following, end)


def spaces_like(state: Any, action: Any) -> Spaces:
    """For a memory that no agent has claimed. Its one Box of actions holds any action."""
    size = np.size(action)
    return Spaces(spec_like(state), BoxActions((-1,) * size, (1,) * size, np.shape(action)))


def spec_like(state: Any) -> ObservationSpec:
    if isinstance(state, dict):
        return NestedSpec("Dict", tuple(state), tuple(map(spec_like, state.values())))
    if isinstance(state, tuple) and any(np.ndim(part) for part in state):
        return NestedSpec("Tuple", tuple(range(len(state))), tuple(map(spec_like, state)))
    array = np.asarray(state)
    return ArraySpec(array.shape, array.dtype.name if array.itemsize == 1 else "float32")


def seed_from_globals() -> int:
    """So that `np.random.seed` makes a program repeat, as it did."""
    return draw_seed(np.random.default_rng(np.random.randint(2**31 - 1)))


def _transitions(storage: Storage, spaces: Spaces, rows: Array) -> Iterator[Transition]:
    def state(leaves: Array | list[Array], number: int) -> Any:
        leaves = leaves if isinstance(leaves, list) else [leaves]
        nested = spaces.observation.nest(iter(leaf[number] for leaf in leaves))
        return tuple(nested) if isinstance(nested, list) else nested

    if not len(rows):
        return
    steps = storage.gather(rows)
    for n, action in enumerate(steps.action.reshape(len(rows), *spaces.action.shape)):
        if not action.shape:
            action = int(action) if action == int(action) else float(action)
        reward, done = float(steps.reward[n]), not steps.discount[n]
        yield state(steps.observation, n), action, reward, state(steps.next_observation, n), done
