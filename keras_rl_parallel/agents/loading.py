"""`krp.load`: an agent from a saved model or a run folder."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_rl_parallel.agents.agent import Agent, run_of
from keras_rl_parallel.agents.builtin import agent_class, default_agent_class
from keras_rl_parallel.algorithms.base import ALGORITHMS, Algorithm
from keras_rl_parallel.algorithms.config import from_json
from keras_rl_parallel.algorithms.d3qn import D3QNAlgorithm
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.common.internals import safe_mode
from keras_rl_parallel.common.settings import as_path
from keras_rl_parallel.envs.actions import DiscreteActions
from keras_rl_parallel.envs.observations import ArraySpec
from keras_rl_parallel.envs.source import EnvSource, InspectedEnv
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.io.best_models import BestFiles
from keras_rl_parallel.io.checkpoints import CheckpointFiles
from keras_rl_parallel.io.model_file import (
    HAND_WRITTEN,
    REBUILD_ADVICE,
    read_metadata,
    read_model,
    read_snapshot,
)
from keras_rl_parallel.io.run_folder import RunFolder
from keras_rl_parallel.io.weights_file import read_weights_for
from keras_rl_parallel.learner.devices import Placement
from keras_rl_parallel.networks.live_model import refuse_whole_policy
from keras_rl_parallel.networks.validation import KnownNetwork
from keras_rl_parallel.networks.weights import Snapshot
from keras_rl_parallel.training import checkpoint
from keras_rl_parallel.training.checkpoint import holds_architecture, newest_description
from keras_rl_parallel.training.run import Run


def load(
    path: str | os.PathLike[str],
    env: Any = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    custom_objects: dict[str, Any] | None = None,
    **settings: Any,
) -> Agent[Any]:
    """Make an agent from a saved model or a run folder. No code stored in them is run.

    From a model, the agent keeps the settings, the critics and its place in the schedules, and
    trains on in a new folder, with an empty replay, a fresh optimizer and targets equal to their
    networks. From a folder, it is the run at its last checkpoint, or its best model if it has none,
    and trains on in that folder; `restore_best` gives its best weights.

    Args:
        path: A .keras or .h5 file, or a run folder.
        env: The env, in any form that an agent takes. `predict` works without one.
        env_kwargs: Arguments with which each copy of the env is made.
        custom_objects: Classes that the file names, as for `keras.models.load_model`.
        **settings: Override the stored settings, except those that shaped the network. `seed`,
            `devices` and `strategy` are taken too, and so are `model`, `actor` and `critic`, which
            stand in for layers that cannot be loaded.
    """
    if env is None and env_kwargs:
        raise ValueError("`env_kwargs` are for making an env. Pass `env` too.")
    file = as_path(path)
    folder = RunFolder.at(file) if file.is_dir() else None
    if folder:
        folder.read_config()  # It refuses a newer format.
    saved = folder and newest_description(folder)
    if folder:
        # Any of the run's models has the architecture, and the checkpoint has the weights.
        files = CheckpointFiles(folder.checkpoints)
        file = files.model if saved and holds_architecture(files) else BestFiles(folder).find_best()
    metadata = read_metadata(file)
    inspected = None if env is None else EnvSource.of(env).with_kwargs(env_kwargs).inspect()
    if metadata is None:
        return _from_foreign_model(file, inspected, custom_objects, settings)
    if metadata.get("algorithm") == HAND_WRITTEN:
        raise RunError(
            f"{path} is of an agent of your own. Pass it to `krp.restore_best(agent, path)`."
        )
    if metadata.get("algorithm") == "DDPGAgent":
        raise RunError(
            f"{file} is from the drop-in `DDPGAgent`, whose actions have no bounds. Pass it to "
            "that agent's `load_weights`, or to `keras.models.load_model` for the actor."
        )
    if isinstance(name := metadata.get("algorithm"), str) and name.lower() not in ALGORITHMS:
        raise RunError(
            f"{file} is of the algorithm {name!r:.100}, which is not registered. Import the file "
            "that defines it first; on the command line, add `--import FILE`."
        )
    try:
        algorithm = ALGORITHMS[metadata["algorithm"].lower()]
        spaces = Spaces.from_dict(metadata["spaces"])
        stored = algorithm.settings_to_keep((saved or metadata)["settings"], settings)
        metadata["steps"] = int(metadata["steps"])
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise RunError(f"The settings stored in {file} are damaged: {error!r}.") from None
    _refuse_reshaping(algorithm, settings, metadata["settings"])
    if inspected and not inspected.spaces.fits(spaces):
        raise RunError(
            f"{file} was trained for {spaces}, but {inspected.source.name} has "
            f"{inspected.spaces}. Pass the env that it was trained on."
        )

    with _device_for(settings):
        models, weights = _read_models(file, metadata, algorithm.roles[0], custom_objects, settings)
    is_default = not metadata.get("has_own_networks")
    models |= {role: settings[role] for role in metadata["weight_shapes"] if role in settings}
    known = {role: KnownNetwork(model, is_default) for role, model in models.items()}
    if not isinstance(settings.get("optimizer", ""), str):
        stored.pop("learning_rate", None)
    # Set apart, because a stored batch size may be rounded to fit this machine's replicas.
    batch_size = stored.pop("batch_size", None)
    arguments: dict[str, Any] = from_json(stored, custom_objects) | settings | known
    run = run_of(agent := agent_class(algorithm.name)(inspected or spaces, **arguments))
    run.continue_from_model(_fitted(weights, run, metadata, file), metadata, batch_size)
    if folder and saved:
        run.open_replay()
        checkpoint.check_fits(run, folder)
        checkpoint.restore(run, folder)
    return agent


def _device_for(settings: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    return tf.device(Placement(settings.get("devices", "auto"), settings.get("strategy")).home)


def _refuse_reshaping(
    kind: type[Algorithm[Any]], settings: dict[str, Any], stored: dict[str, Any]
) -> None:
    for name in kind.fixed_settings():
        if name in settings and not np.array_equal(settings[name], stored.get(name, ())):
            raise ValueError(f"`{name}` shapes a new network, so it cannot change a saved one.")


def _read_models(
    file: Path,
    metadata: dict[str, Any],
    role: str,
    custom_objects: dict[str, Any] | None,
    given: dict[str, Any],
) -> tuple[dict[str, keras.Model], Snapshot]:
    """The networks that were not given, by their argument's name, and all the weights."""
    models, model = {}, None
    if role not in given:
        if not metadata["has_model"]:
            raise RunError(f"{file} has layers that cannot describe themselves. {REBUILD_ADVICE}")
        models[role] = model = read_model(file, custom_objects)
        if metadata["wraps_network"]:
            models[role] = next(part for part in model.layers if isinstance(part, keras.Model))
    if "critic" in metadata and "critic" not in given:
        try:
            with safe_mode():
                critic = keras.saving.deserialize_keras_object(metadata["critic"], custom_objects)
        except (TypeError, ValueError, NotImplementedError):
            critic = None
        if isinstance(critic, keras.Model):
            models["critic"] = critic
        else:
            warnings.warn(
                f"The critic in {file} has code of its own, so further training starts with new, "
                "default critics. To keep the old ones, pass `critic=` or `custom_objects`.",
                stacklevel=1,
            )
    return models, read_snapshot(file, model)


def _fitted(stored: Snapshot, run: Run, metadata: dict[str, Any], file: Path) -> Snapshot:
    """The weights that the agent's networks take, once their shapes are known to be the file's."""
    shapes = run.models.weight_shapes()
    for role in shapes.keys() & metadata["weight_shapes"].keys():
        if shapes[role] != metadata["weight_shapes"][role]:
            raise RunError(
                f"The {role} in {file} has weights of shapes {metadata['weight_shapes'][role]}, "
                f"but the one given has {shapes[role]}. Build it as it was built for training."
            )
    end = None if "critic" in shapes else run.models.live.size
    return Snapshot(stored.weights[:end], stored.updates)


def _from_foreign_model(
    file: Path,
    env: InspectedEnv | None,
    custom_objects: dict[str, Any] | None,
    settings: dict[str, Any],
) -> Agent[Any]:
    """A Q-network or an actor that other code saved."""
    _refuse_reshaping(D3QNAlgorithm, settings, {})
    given = settings.get("model", settings.get("actor"))
    with _device_for(settings):
        model = read_model(file, custom_objects) if given is None else given
        model = model() if callable(model) and not isinstance(model, keras.Layer) else model
    refuse_whole_policy(model)
    spaces = env.spaces if env else _spaces_of(model, file)
    kind = default_agent_class(spaces)
    agent = kind(env or spaces, **settings | {kind.algorithm_type.roles[0]: model})
    if given is not None:
        for variable, value in read_weights_for(model, file):
            variable.assign(value)
    return agent


def _spaces_of(model: keras.Model, file: Path) -> Spaces:
    inputs, outputs = getattr(model, "input_shape", None), getattr(model, "output_shape", None)
    if not (isinstance(inputs, tuple) and isinstance(outputs, tuple) and len(outputs) == 2):
        raise RunError(f"{file} is not a Q-network, with one input and a value for each action.")
    return Spaces(ArraySpec(inputs[1:], "float32"), DiscreteActions((outputs[1],), (0,)))
