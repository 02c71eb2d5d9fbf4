"""Plays by a controller: the user's own function from an observation to an action."""

import copy
import dataclasses
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.actors.policies import Field, Policy
from keras_rl_parallel.actors.programs import ActorModel
from keras_rl_parallel.common import pickling
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import EnvError, users_traceback
from keras_rl_parallel.envs import lookup
from keras_rl_parallel.envs.actions import ActionSpec, BoxActions
from keras_rl_parallel.envs.checked import parameters_of
from keras_rl_parallel.envs.identity import digest_of
from keras_rl_parallel.envs.object_graph import is_env
from keras_rl_parallel.envs.observations import split_leaves
from keras_rl_parallel.envs.spaces import Spaces

Controller = Callable[..., Any]
FAILURE_START = "The controller"  # Of a message about one.


@dataclasses.dataclass(frozen=True)
class ControllerPolicy(Policy):
    """Takes the actions of a `ControllerProgram`. `digest` tells one controller from another."""

    digest: str

    def state_fields(self, actions: ActionSpec) -> list[Field]:
        return [("is_under_way", bool)]

    def act(
        self,
        forward: Any,
        observations: Array,
        masked: Array | None,
        state: Array,
        rng: np.random.Generator,
    ) -> Any:
        actions = forward(observations, masked, ~state["is_under_way"])
        state["is_under_way"] = True
        return actions

    def choose(
        self, outputs: Array, rng: np.random.Generator, masked: Array | None, state: Array
    ) -> Any:
        return outputs

    def greedy(self) -> Policy:
        return self


@dataclasses.dataclass(frozen=True, eq=False)
class ControllerProgram:
    """Each env gets a controller of its own, so that one with a state, such as a PID, works."""

    source: str | bytes | Controller  # "file.py:name", a pickle, or one that cannot be copied.
    spaces: Spaces
    weight_count: int = 0
    notice: str = ""

    @property
    def is_portable(self) -> bool:
        return not callable(self.source)

    def bind(self, weights: Array) -> Callable[..., Any]:
        self._copies.extend([] if self._copies else [self._new_copy()])  # Imports may take long.
        return self.act

    @functools.cached_property
    def _copies(self) -> list[tuple[Controller, bool]]:
        return []

    def __reduce__(self) -> tuple[Any, ...]:
        """An actor keeps one for all requests, and so the controllers keep their states."""
        return _known_program, (self.source, self.spaces)

    def _new_copy(self) -> tuple[Controller, bool]:
        """A controller, and whether it takes a mask."""
        found: Any = self.source
        if isinstance(found, str):
            found = copy.deepcopy(lookup.find(found))
        elif isinstance(found, bytes):
            found = pickle.loads(found)
        return found, "action_mask" in parameters_of(found)

    def act(self, observations: Array, masked: Array | None, is_first: Array) -> Any:
        """An action for each env. `is_first` marks those whose episodes begin."""
        self._copies.extend(self._new_copy() for _ in range(len(is_first) - len(self._copies)))
        leaves, actions = split_leaves(observations), []
        for row, (controller, takes_mask) in enumerate(self._copies[: len(is_first)]):
            observation = self.spaces.observation.from_leaves(leaf[row] for leaf in leaves)
            mask = {"action_mask": ~masked[row]} if takes_mask and masked is not None else {}
            try:
                if is_first[row] and hasattr(controller, "reset"):
                    controller.reset()
                action = controller(observation, **mask)
            except Exception as error:
                raise EnvError(f"{FAILURE_START} raised:\n\n{users_traceback(error)}") from None
            actions.append(self._stored(action))
        return np.array(actions) if isinstance(self.spaces.action, BoxActions) else actions

    def _stored(self, action: Any) -> Any:
        """A Box's action is clipped to its bounds, as an agent's is."""
        spec = self.spaces.action
        try:
            row = np.asarray(action, np.float64).reshape(1, -1)
            if not isinstance(spec, BoxActions):
                return int(spec.from_env(row)[0])
            if row.shape[1] == spec.size:
                return spec.from_env(np.clip(row, spec.low, spec.high))[0]
        except (ValueError, TypeError):
            pass
        raise EnvError(f"{FAILURE_START} returned {action!r:.200}, which is no action of {spec}.")


@functools.lru_cache(maxsize=1)
def _known_program(source: Any, spaces: Spaces) -> ControllerProgram:
    return ControllerProgram(source, spaces)


@dataclasses.dataclass(frozen=True)
class Advised(Policy):
    """Acts by `inner`, and records what a controller would have done (Ross et al., 2011).

    That costs no env step, and shows how to recover from mistakes that the controller never makes.
    """

    inner: Policy
    adviser: ControllerProgram

    @property
    def recorded(self) -> Sequence[str]:
        return (*self.inner.recorded, "advice", "is_advised")

    def state_fields(self, actions: ActionSpec) -> list[Field]:
        own = [("advice", np.float32, actions.stored_shape), ("is_advised", bool)]
        return [*self.inner.state_fields(actions), *own]

    def act(
        self,
        forward: Any,
        observations: Array,
        masked: Array | None,
        state: Array,
        rng: np.random.Generator,
    ) -> Any:
        try:
            state["advice"] = self.adviser.act(observations, masked, ~state["is_advised"])
            state["is_advised"] = True
        except EnvError:  # It need not know what to do where it would never have gone.
            state["is_advised"] = False
        return self.inner.act(forward, observations, masked, state, rng)

    def choose(
        self, outputs: Array, rng: np.random.Generator, masked: Array | None, state: Array
    ) -> Any:
        return self.inner.choose(outputs, rng, masked, state)

    def greedy(self) -> Policy:
        return self.inner.greedy()


def names_code(given: Any) -> bool:
    return isinstance(given, str) and ".py:" in given


def controller_parts(
    given: str | Controller, spaces: Spaces
) -> tuple[ActorModel, ControllerPolicy]:
    """`given` is a controller, or "file.py:function"."""
    source: Any = lookup.absolute(given) if isinstance(given, str) else None
    controller = lookup.find(source) if source else given
    if isinstance(controller, type) or is_env(controller) or not callable(controller):
        raise TypeError(
            "Expected a controller: a function, or an object that can be called, from an "
            f"observation to an action. Received: {controller!r:.200}"
        )
    try:
        source = source or pickling.dumps(controller)
    except Exception:
        source = controller
    model = ActorModel(ControllerProgram(source, spaces), np.zeros(0))
    return model, ControllerPolicy(digest_of(controller))
