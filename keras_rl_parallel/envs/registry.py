"""Carries the calling process's Gymnasium registrations into actors."""

import contextlib
import dataclasses
import pickle
import sys
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from keras_rl_parallel.common import pickling


@dataclasses.dataclass(frozen=True)
class _LazyEntryPoint:
    """Unpickled on use, so that an actor never imports the module of an env it does not run."""

    pickled: bytes

    def __call__(self, **kwargs: Any) -> Any:
        return pickle.loads(self.pickled)(**kwargs)


def creator_of(spec: EnvSpec) -> Any:
    """The class or function that a registration names."""
    creator = spec.entry_point
    if isinstance(creator, _LazyEntryPoint):
        return pickle.loads(creator.pickled)
    return load_env_creator(creator) if isinstance(creator, str) else creator


def old_gym_specs() -> dict[str, EnvSpec]:
    """What others have registered with the old `gym` package, if that is imported."""
    registry = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
    specs = {}
    for env_id, spec in dict(getattr(registry, "env_specs", registry)).items():
        if not str(spec.entry_point).startswith("gym."):
            kwargs = getattr(spec, "kwargs", None) or getattr(spec, "_kwargs", {})
            limit = spec.max_episode_steps
            specs[env_id] = EnvSpec(
                env_id, spec.entry_point, max_episode_steps=limit, kwargs=kwargs
            )
    return specs


def export_registrations() -> dict[str, bytes]:
    """Pickle each registration apart, so that a bad one cannot spoil the rest."""
    exported = {}
    for env_id, spec in (old_gym_specs() | gymnasium.registry).items():
        # One that cannot be pickled matters only if it is the run's env, which is checked apart.
        with contextlib.suppress(Exception):
            creator: Any = spec.entry_point
            if isinstance(creator, str) and creator.startswith("__main__:"):
                creator = load_env_creator(creator)
            if callable(creator):
                creator = _LazyEntryPoint(pickling.dumps(creator))
            exported[env_id] = pickling.dumps(dataclasses.replace(spec, entry_point=creator))
    return exported


def import_registrations(exported: dict[str, bytes]) -> None:
    for env_id, pickled in exported.items():
        with contextlib.suppress(Exception):
            gymnasium.registry[env_id] = pickle.loads(pickled)
