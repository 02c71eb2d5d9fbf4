"""Copies a user's agent into actors, without its models, its replay or its live env."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.common import pickling
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.compat._common.memory import TransitionMemory
from keras_rl_parallel.compat._common.models import Acting, DropInModels
from keras_rl_parallel.compat._common.old_env import OldApiEnv
from keras_rl_parallel.compat._common.script import ActorLink
from keras_rl_parallel.envs.checked import layers_of
from keras_rl_parallel.envs.observations import ObservationSpec
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.devices import Devices, Placement

_LINK = "link"


class CopiedToActors:
    """Remembers its constructor's arguments, in case an actor has to call it again."""

    _link: ActorLink | None = None
    _devices: Devices = "auto"  # Private, as a user's subclass may have `devices` of its own.
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        agent = super().__new__(cls)
        agent._arguments = arguments, keywords
        return agent

    def _use_devices(self, devices: Devices) -> None:
        if not self._link and devices != "auto":
            self._devices = Placement(devices).devices

    def _on_own_device(self) -> contextlib.AbstractContextManager[None]:
        """For building models."""
        return tf.device(Placement(self._devices).home)


class ActingModel:
    """Stands in for the Keras model in an actor."""

    def __init__(self, link: ActorLink, spec: ObservationSpec) -> None:
        self._link = link
        self._act = Acting(spec, link.outputs)

    def predict(self, batch: Any, *ignored: Any, **options: Any) -> Array:
        return self._act(batch).view(_Output)

    predict_on_batch = __call__ = predict

    def save(self, filepath: str | os.PathLike[str], *ignored: Any, **options: Any) -> None:
        self._link.call("model.save", os.path.abspath(filepath))  # noqa: PTH100

    def save_weights(self, filepath: str | os.PathLike[str], *ignored: Any, **_: Any) -> None:
        self._link.call("model.save_weights", os.path.abspath(filepath))  # noqa: PTH100

    def summary(self, *ignored: Any, **options: Any) -> None:
        """Only the calling process has the layers to list."""

    def __getattr__(self, name: str) -> Any:
        raise _not_in_actors(f"the model's `{name}`")


class _Output(np.ndarray[Any, Any]):
    """Also takes the `.numpy()` that follows a call of a Keras model."""

    def numpy(self) -> Any:
        return self


class _Absent:
    def __init__(self, what: str) -> None:
        self._what = what

    def __getattr__(self, name: str) -> Any:
        raise _not_in_actors(f"`{name}` of {vars(self).get('_what')}")


class ActingModels:
    """Stands in for a `DropInModels` in an actor."""

    def __init__(self, link: ActorLink, spaces: Spaces, models: Any, targets: Any) -> None:
        self.spaces, self.models, self.targets = spaces, models, targets
        self.act = Acting(spaces.observation, link.outputs)
        self.run = self.trainer = None

    def refresh_models(self) -> None:
        """An actor's weights are refreshed with its requests."""


def _not_in_actors(what: str) -> AttributeError:
    return AttributeError(
        f"An actor cannot use {what}, as only the calling process has Keras models. An actor may "
        "call the model's `predict`, `save` and `save_weights`. Remove your own `replay` or "
        "`update_target_model` in favour of the inherited one, and load weights before the run."
    )


def pickle_for_actors(
    agent: CopiedToActors,
    models: DropInModels,
    start: Callable[[Any, ActorLink], None],
    steps: int,
    left_out: Sequence[Any],
) -> bytes:
    """A script that calls `start` with a copy of the agent. `left_out` are Keras objects."""
    state = dict(vars(agent))
    arguments = state.pop("_arguments")

    def dumps(value: Any, agent_state: dict[str, Any]) -> bytes:
        pickler = _Pickler(file := io.BytesIO(), agent, agent_state, models, steps, left_out)
        pickler.dump(value)
        return file.getvalue()

    failures = {}
    for name, value in {"the class": type(agent), "the env": start, **state}.items():
        try:
            dumps(value, {})
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}"
    remade = [name for name in failures if state.pop(name, None) is not None]
    try:
        payload = dumps((type(agent), agent, start, remade and arguments), state)
    except Exception as error:
        raise ValueError(
            f"The agent cannot be sent to actors ({type(error).__name__}: {error}). Its class, its "
            "env or its arguments refer to something that cannot be copied, such as a connection "
            "or an open file. Make that in the constructor, or pass a function that makes the env."
        ) from None
    if remade:
        causes = "; ".join(f"`{name.lstrip('_')}`: {failures[name]}" for name in remade)
        warnings.warn(
            f"Some attributes cannot be copied ({causes}), so each actor calls "
            f"{type(agent).__name__}'s constructor again to make its own.",
            stacklevel=1,
        )
    return pickle.dumps(functools.partial(_start_copy, payload))


class _Pickler(pickling.Pickler):
    def __init__(
        self,
        file: io.BytesIO,
        agent: CopiedToActors,
        state: dict[str, Any],
        models: DropInModels,
        steps: int,
        left_out: Sequence[Any],
    ) -> None:
        super().__init__(file)
        self._steps = steps
        self._link = link = object()
        targets = [_Absent("the target model") for _ in models.models]
        absent = [*models.models[1:], *models.made_targets, *left_out]
        self._reductions: dict[int, Any] = {
            **{id(value): (_Absent, (f"a {type(value).__name__}",)) for value in absent},
            **{
                id(layer): (_layer_of, (env, depth))
                for env in vars(agent).values()
                if isinstance(env, OldApiEnv) and env.is_remade
                for depth, layer in enumerate(layers_of(env.original))
            },
            id(agent): (object.__new__, (type(agent),), state | {"_link": link}),
            id(models): (ActingModels, (link, models.spaces, models.models, targets)),
            id(models.models[0]): (ActingModel, (link, models.spaces.observation)),
        }

    def persistent_id(self, value: Any) -> str | None:
        return _LINK if value is self._link else None

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._reductions:
            return self._reductions[id(value)]
        if isinstance(value, OldApiEnv):
            return _remade_env, (self._link, value.recipe())
        if isinstance(value, TransitionMemory):
            state = value.state_for_actor(self._steps) | {"link": self._link}
            return object.__new__, (type(value),), state
        if isinstance(value, _Absent):
            return _Absent, (value._what,)
        return super().reducer_override(value)


def _remade_env(link: ActorLink, recipe: Any) -> OldApiEnv:
    return OldApiEnv.remade(recipe, link.index, link.seed)


def _layer_of(env: OldApiEnv, depth: int) -> Any:
    """For an attribute such as `self.game = self.env.unwrapped`."""
    return layers_of(env.original)[depth]


def _start_copy(payload: bytes, link: ActorLink) -> None:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> ActorLink:
            return link

    _, agent, start, arguments = Unpickler(io.BytesIO(payload)).load()
    if arguments:
        copied = dict(vars(agent))
        agent.__init__(*arguments[0], **arguments[1])
        vars(agent).update(copied)
    start(agent, link)
