"""The run of a hand-written agent, which has its own models, its own replay and its own updates."""

from __future__ import annotations

import itertools
import math
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import numpy as np

from keras_rl_parallel.actors.programs import BlankProgram, Program
from keras_rl_parallel.algorithms.config import AgentConfig
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.errors import DivergenceError
from keras_rl_parallel.envs.actions import BoxActions
from keras_rl_parallel.envs.observations import ArraySpec
from keras_rl_parallel.envs.source import EnvSource, InspectedEnv
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.handwritten.acting import ActingPrograms
from keras_rl_parallel.handwritten.program import LoopAlgorithm
from keras_rl_parallel.handwritten.stored_agent import build_config, is_optimizer, trained_parts
from keras_rl_parallel.handwritten.traced import TracedCall
from keras_rl_parallel.io import model_file
from keras_rl_parallel.io.best_models import RankedModel
from keras_rl_parallel.learner.base import Learner
from keras_rl_parallel.learner.devices import Placement
from keras_rl_parallel.learner.native_learner import NoFeed
from keras_rl_parallel.networks.live_model import uncompiled
from keras_rl_parallel.networks.portability import architecture_of, custom_parts
from keras_rl_parallel.networks.weights import Snapshot, beside, flatten, write_weights
from keras_rl_parallel.replay.buffers import ReplayBuffer
from keras_rl_parallel.replay.chunk import Chunk
from keras_rl_parallel.replay.scaling import Scaling
from keras_rl_parallel.replay.storage import Storage
from keras_rl_parallel.training.run import Run

_NO_SPACES = Spaces(ArraySpec((0,), "float32"), BoxActions((), (), (0,)))
_ROWS = 1024  # No request is longer than half of this.


def _not_ours(*_: Any, **__: Any) -> NoReturn:
    raise AssertionError("A hand-written agent makes its own networks and updates.")


class _HandWritten(LoopAlgorithm):
    name: ClassVar = model_file.HAND_WRITTEN
    outputs_are_values: ClassVar = False
    default_network = output_shapes = new_update = _not_ours
    policy = LoopAlgorithm.training_policy

    def new_buffer(self, scaling: Scaling) -> ReplayBuffer:
        return _NoReplay(Storage(self.spaces, _ROWS, n_step=1, gamma=1), np.random.default_rng(0))


class _NoReplay(ReplayBuffer):
    def add(self, chunk: Chunk) -> None:
        """The agent has been told of these steps by its own methods."""

    def scalars(self) -> dict[str, float]:
        return {}


class AgentLearner(Learner):
    """Reads the weights that the agent's own methods train.

    Its flat weights are those of the agent's parts in the order in which they were built. So an
    earlier snapshot is of the first few.

    Attributes:
        names: Of those parts.
        places: Where each variable is in the flat weights, by its `id`.
        iterations: The most steps that an optimizer had taken when the weights were last read.
    """

    batch_size, block_capacity, noise_size, trained_size = 1, 32, 0, 0
    update_seconds = 1e-3
    summary = "your agent's methods, in this process"
    run_block = predict = set_learning_rate = _not_ours

    def __init__(self, agent: Any) -> None:
        self.names: list[str] = []
        self.places: dict[int, slice] = {}
        self.iterations = 0
        self._read_names: list[str] | None = None
        self.parts = trained_parts(agent)
        self.optimizers = [part for part in self.parts.values() if is_optimizer(part)]

    @property
    def variables(self) -> list[Any]:
        """In the order of the flat weights."""
        return [each for name in self.names for each in weights_of(self.parts[name])]

    def new_feed(self) -> NoFeed:
        return NoFeed()

    def compile(self) -> None:
        """Each call is traced when it first comes."""

    def weights(self) -> Array:
        trained = [name for name, part in self.parts.items() if not is_optimizer(part)]
        built = [name for name in trained if getattr(self.parts[name], "built", True)]
        self.names += [name for name in built if name not in self.names]
        if self._read_names != self.names:
            variables = self.variables
            ends = [0, *itertools.accumulate(math.prod(each.shape) for each in variables)]
            self.places = dict(zip(map(id, variables), map(slice, ends, ends[1:]), strict=True))
            with beside(variables):
                self._read = TracedCall(
                    lambda: [
                        flatten([[], *variables]),
                        *(tf.identity(each.iterations) for each in self.optimizers),
                    ],
                    [],
                    uses_xla=False,
                )
            self._read_names = [*self.names]
        weights, *iterations = self._read([])
        self.iterations = int(max(iterations, default=0))
        return weights

    def load_weights(self, weights: Array) -> None:
        for name, shapes in self.shapes(len(weights)).items():
            write_weights(weights_of(self.parts[name]), weights)
            weights = weights[sum(map(math.prod, shapes)) :]

    def shapes(self, count: float) -> dict[str, list[list[int]]]:
        """Of the parts that so many weights are of."""
        found = {}
        for name in self.names:
            shapes = [list(each.shape) for each in weights_of(self.parts[name])]
            if (count := count - sum(map(math.prod, shapes))) >= 0:
                found[name] = shapes
        return found

    def get_state(self) -> dict[str, Array]:
        """The run's program stores each variable in its own dtype."""
        return {"weights": self.weights()}

    def set_state(self, arrays: dict[str, Array], updates: int) -> None:
        """The run's program restores them."""

    def describe(self) -> dict[str, str]:
        kinds = {name: type(part).__name__ for name, part in self.parts.items()}
        optimizers = {name: kinds.pop(name) for name in [*kinds] if is_optimizer(self.parts[name])}
        return {"network": ", ".join(kinds), "optimizer": ", ".join(optimizers.values())}


def weights_of(part: Any) -> list[Any]:
    return list(getattr(part, "weights", [part]))


class AgentRun(Run):
    """Its own replay stays empty.

    Attributes:
        acting: The models that actors call. The first of them is that of the best files.
    """

    learner: AgentLearner  # type: ignore[assignment]

    def __init__(self, agent: Any, source: EnvSource, seed: int) -> None:
        config = AgentConfig(
            buffer_size=_ROWS,
            n_step=1,
            updates_per_step=1,
            prioritized=False,
            normalize_observations=False,
            reward_scale=1.0,
        )
        env = InspectedEnv(source, _NO_SPACES, None)
        super().__init__(_HandWritten(config, _NO_SPACES, seed), env, {}, Placement("auto"))
        self.learner, self.acting = AgentLearner(agent), ActingPrograms()
        self.notes: list[str] = []
        self._settings = _plain_settings(agent)

    @property
    def settings(self) -> dict[str, Any]:
        return self._settings

    @property
    def program(self) -> Program:
        return BlankProgram(0)

    @property
    def notices(self) -> list[str]:
        return self.notes

    @property
    def loading_advice(self) -> str:
        if not (parts := custom_parts(self.model)):
            return ""
        return (
            f"The model has code of its own ({', '.join(parts)}), so Keras may not load "
            "best.keras. `krp.restore_best(agent, run_dir)` restores its weights in any case."
        )

    @property
    def optimizer(self) -> Any:
        return next(iter(self.learner.optimizers), None)

    @property
    def model(self) -> keras.Model:
        """The first that actors have called, or else the agent's first."""
        models = [each for each in self.learner.parts.values() if isinstance(each, keras.Model)]
        called = (m for layer in self.acting.layers for m in models if layer in (m, *m.layers))
        return next(called, None) or next((m for m in models if m.built), models[0])

    def learning_rate_change(self) -> None:
        """A callback sets it on the agent's own optimizer."""

    def prepare_learner(self) -> Any:
        self.state.latest = Snapshot(self.learner.weights(), self.history.updates)
        return self.learner

    def take_updates(self) -> bool:
        """Count what the agent's methods have just done, and say whether any weight has changed."""
        earlier, latest = self.learner.iterations, self.state.latest
        weights, iterations = self.learner.weights(), self.learner.iterations
        assert latest is not None
        if not np.isfinite(weights).all():
            self.learner.load_weights(latest.weights)
            raise DivergenceError(
                f"A weight stopped being finite near step {self.history.steps:,}. The best models "
                "are kept. Try a lower learning rate, or smaller states and rewards."
            )
        has_moved = not np.array_equal(weights[: len(latest.weights)], latest.weights)
        # An agent may also set its weights without an optimizer.
        self.history.updates += iterations - earlier if iterations else has_moved
        if has_changed := has_moved or len(weights) != len(latest.weights):
            self.state.latest = Snapshot(weights, self.history.updates)
        return has_changed

    def save_model(
        self, candidate: RankedModel, path: Path, rank: dict[str, Any] | None = None
    ) -> None:
        weights = candidate.snapshot.weights
        metadata = {
            "algorithm": self.algorithm.name,
            "settings": self.settings,
            "steps": candidate.step,
            "updates": candidate.snapshot.updates,
            "parts": self.learner.shapes(len(weights)),
            "builds": {name: build_config(self.learner.parts[name]) for name in self.learner.names},
        }
        model = uncompiled(self.model)
        exact = [(each, each.numpy()) for each in self.learner.variables]
        self.learner.load_weights(weights)
        try:
            stored = model if model.built and architecture_of(model) else None
            model_file.write_model(
                stored, path, metadata | ({"rank": rank} if rank else {}), weights
            )
        finally:
            for variable, value in exact:
                variable.assign(value)


def _plain_settings(agent: Any) -> dict[str, Any]:
    public = {name: value for name, value in vars(agent).items() if name[0] != "_"}
    return {
        name: value
        for name, value in public.items()
        if type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
    }
