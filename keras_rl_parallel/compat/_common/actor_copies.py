"""What an actor's copy of a drop-in class has in place of its models, its memory and its env."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Callable
from typing import Any

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.common.user_code import is_users_file
from keras_rl_parallel.compat._common.memory import TransitionMemory
from keras_rl_parallel.compat._common.models import Acting, DropInModels
from keras_rl_parallel.compat._common.old_env import OldApiEnv
from keras_rl_parallel.envs.checked import layers_of
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.handwritten.copies import LINK, Copier, Reduction
from keras_rl_parallel.handwritten.link import ActorLink
from keras_rl_parallel.handwritten.parts import Opaque
from keras_rl_parallel.handwritten.stand_ins import Absent, ActingModel, Output
from keras_rl_parallel.learner.devices import Devices, Placement

_ADVICE = (
    "An actor may call the model's `predict`, `save` and `save_weights`. Remove your own `replay` "
    "or `update_target_model` in favour of the inherited one, and load weights before the run. To "
    "keep your own, use your class as it was, with `krp.run_parallel`."
)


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


class DropInCopier(Copier):
    def __init__(self, agent: Any, models: DropInModels, steps: int, *, is_local: bool) -> None:
        """The run has taken so many `steps`."""
        super().__init__(agent, is_local=is_local)
        self._steps = steps
        targets = [Absent("the target model", _ADVICE) for _ in models.models]
        others = [*models.models[1:], *models.made_targets]
        self.reductions |= {id(model): (Absent, ("this model", _ADVICE)) for model in others}
        self.reductions[id(models)] = _ActingModels, (LINK, models.spaces, models.models, targets)
        self.reductions[id(models.models[0])] = _ActingPolicy, (LINK, models.spaces)
        for env in vars(agent).values():
            if isinstance(env, OldApiEnv) and env.is_remade:
                layers = enumerate(layers_of(env.original))
                self.reductions |= {id(it): (_layer_of, (env, depth)) for depth, it in layers}
            self.envs += layers_of(env.original) if isinstance(env, OldApiEnv) else []

    def reduce(self, value: Any) -> Reduction | None:
        if isinstance(value, OldApiEnv):
            return _remade_env, (LINK, value.recipe())
        if isinstance(value, TransitionMemory):
            state = value.state_for_actor(self._steps) | {"link": LINK}
            return object.__new__, (type(value),), state
        return super().reduce(value)


def construct_again(
    start: Callable[[Any, ActorLink], None], missing: set[str], agent: Any, link: ActorLink
) -> None:
    """For the attributes that could not be copied. The others stay as they were."""
    for name in missing:
        delattr(agent, name)
    copied, (arguments, keywords) = dict(vars(agent)), agent._arguments
    agent.__init__(*arguments, **keywords)
    vars(agent).update(copied)
    start(agent, link)


def ask_to_save(link: ActorLink, method: str, arguments: Any, keywords: Any) -> None:
    """It also tells from which line of the user's, and whether in the actor's last episode."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    line = next((f.f_lineno for f in frames if is_users_file(f.f_code.co_filename)), 0)
    link.call("save", method, arguments, keywords, line, link.is_in_last_episode)


class _ActingPolicy(ActingModel):
    """Its program is that of the run's own policy."""

    def __init__(self, link: ActorLink, spaces: Spaces) -> None:
        super().__init__(link, "the model", _ADVICE)
        self._act = Acting(spaces.observation, self._outputs)

    def __call__(self, batch: Any, *ignored: Any, **options: Any) -> Array:
        return self._act(batch).view(Output)

    def _outputs(self, observations: Array) -> Array:
        self._link.begin_step()
        return self._link.forward(observations)

    def _save(self, method: str, path: Any, arguments: Any, keywords: Any) -> None:
        ask_to_save(self._link, f"model.{method}", (os.path.abspath(path),), {})  # noqa: PTH100


class _ActingModels(Opaque):
    """Stands in for a `DropInModels`."""

    def __init__(self, link: ActorLink, spaces: Spaces, models: Any, targets: Any) -> None:
        self.spaces, self.models, self.targets, self.act = spaces, models, targets, models[0]._act
        self.run = self.trainer = None

    def refresh_models(self) -> None:
        """An actor's weights are refreshed with its requests."""


def _remade_env(link: ActorLink, recipe: Any) -> OldApiEnv:
    env = OldApiEnv.remade(recipe, link.index, link.seed)
    link.envs += layers_of(env.original)
    return env


def _layer_of(env: OldApiEnv, depth: int) -> Any:
    """For an attribute such as `self.game = self.env.unwrapped`."""
    return layers_of(env.original)[depth]
