"""`krp.load`: an agent from a saved model or a run folder."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from keras_rl_parallel.agents.adoption import KnownNetwork
from keras_rl_parallel.agents.algorithms import ALGORITHMS, default_algorithm
from keras_rl_parallel.agents.base import Agent
from keras_rl_parallel.agents.config import NETWORK_SETTINGS, from_json
from keras_rl_parallel.agents.live_model import refuse_whole_policy
from keras_rl_parallel.agents.saving import read_snapshot
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.common.settings import as_path
from keras_rl_parallel.envs.actions import DiscreteActions
from keras_rl_parallel.envs.observations import ArraySpec
from keras_rl_parallel.envs.source import EnvSource, InspectedEnv
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.runtime import keras, safe_mode
from keras_rl_parallel.learner.weights import Snapshot
from keras_rl_parallel.storage.best_files import BestFiles
from keras_rl_parallel.storage.checkpoints import CheckpointFiles
from keras_rl_parallel.storage.model_file import REBUILD_ADVICE, read_model, read_note
from keras_rl_parallel.storage.run_folder import RunFolder
from keras_rl_parallel.storage.weights_file import read_weights_for
from keras_rl_parallel.training.checkpoint import holds_architecture, newest_description


def load(
    path: str | os.PathLike[str],
    env: Any = None,
    *,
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
        custom_objects: Classes that the file names, as for `keras.models.load_model`.
        **settings: Override the stored settings, except those that shaped the network. `seed`
            and `strategy` are taken too, and so are `model`, `actor` and `critic`, which stand in
            for layers that cannot be loaded.
    """
    file = as_path(path)
    folder = RunFolder.at(file) if file.is_dir() else None
    if folder:
        folder.read_config()  # It refuses a newer format.
    saved = folder and newest_description(folder)
    if folder:
        # Any of the run's models has the architecture, and the checkpoint has the weights.
        files = CheckpointFiles(folder.checkpoints)
        file = files.model if saved and holds_architecture(files) else BestFiles(folder).find_best()
    note = read_note(file)
    inspected = None if env is None else EnvSource.of(env).inspect()
    if note is None:
        return _from_foreign_model(file, inspected, custom_objects, settings)
    if note.get("algorithm") == "DDPGAgent":
        raise RunError(
            f"{file} is from the drop-in `DDPGAgent`, whose actions have no bounds. Pass it to "
            "that agent's `load_weights`, or to `keras.models.load_model` for the actor."
        )
    try:
        algorithm = ALGORITHMS[note["algorithm"].lower()]
        spaces = Spaces.from_dict(note["spaces"])
        stored = algorithm._settings_to_keep((saved or note)["settings"], settings)
        note["steps"] = int(note["steps"])
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise RunError(f"The settings stored in {file} are damaged: {error!r}.") from None
    _refuse_reshaping(settings, note["settings"])
    if inspected and not inspected.spaces.fits(spaces):
        raise RunError(
            f"{file} was trained for {spaces}, but {inspected.source.name} has "
            f"{inspected.spaces}. Pass the env that it was trained on."
        )

    models, weights = _read_models(file, note, algorithm._network_role, custom_objects, settings)
    is_default = not note.get("has_own_networks")
    models |= {role: settings[role] for role in note["weight_shapes"] if role in settings}
    known = {role: KnownNetwork(model, is_default) for role, model in models.items()}
    if not isinstance(settings.get("optimizer", ""), str):
        stored.pop("learning_rate", None)
    # Set apart, because a stored batch size may be rounded to fit this machine's replicas.
    batch_size = stored.pop("batch_size", None)
    # Restoring a checkpoint needs only the env's spaces.
    stand_in = InspectedEnv(EnvSource(None, ""), spaces, None) if saved else spaces
    agent: Agent[Any] = algorithm(
        inspected or stand_in, **from_json(stored, custom_objects) | settings | known
    )
    agent._resume(_fitted(weights, agent, note, file), note, batch_size)
    if folder and saved:
        agent._restore(folder)
        agent._env = inspected
    return agent


def _refuse_reshaping(settings: dict[str, Any], stored: dict[str, Any]) -> None:
    for name in NETWORK_SETTINGS:
        if name in settings and not np.array_equal(settings[name], stored.get(name, ())):
            raise ValueError(f"`{name}` shapes a new network, so it cannot change a saved one.")


def _read_models(
    file: Path,
    note: dict[str, Any],
    role: str,
    custom_objects: dict[str, Any] | None,
    given: dict[str, Any],
) -> tuple[dict[str, keras.Model], Snapshot]:
    """The networks that were not given, by their argument's name, and all the weights."""
    models, model = {}, None
    if role not in given:
        if not note["has_model"]:
            raise RunError(f"{file} has layers that cannot describe themselves. {REBUILD_ADVICE}")
        models[role] = model = read_model(file, custom_objects)
        if note["wraps_network"]:
            models[role] = next(part for part in model.layers if isinstance(part, keras.Model))
    if "critic" in note and "critic" not in given:
        try:
            with safe_mode():
                critic = keras.saving.deserialize_keras_object(note["critic"], custom_objects)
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


def _fitted(stored: Snapshot, agent: Agent[Any], note: dict[str, Any], file: Path) -> Snapshot:
    """The weights that the agent's networks take, once their shapes are known to be the file's."""
    shapes = agent._weight_shapes()
    for role in shapes.keys() & note["weight_shapes"].keys():
        if shapes[role] != note["weight_shapes"][role]:
            raise RunError(
                f"The {role} in {file} has weights of shapes {note['weight_shapes'][role]}, but "
                f"the one given has {shapes[role]}. Build it as it was built for training."
            )
    end = None if "critic" in shapes else agent._live_model.size
    return Snapshot(stored.weights[:end], stored.updates)


def _from_foreign_model(
    file: Path,
    env: InspectedEnv | None,
    custom_objects: dict[str, Any] | None,
    settings: dict[str, Any],
) -> Agent[Any]:
    """A Q-network or an actor that other code saved."""
    _refuse_reshaping(settings, {})
    given = settings.get("model", settings.get("actor"))
    model = read_model(file, custom_objects) if given is None else given
    model = model() if callable(model) and not isinstance(model, keras.Layer) else model
    refuse_whole_policy(model)
    spaces = env.spaces if env else _spaces_of(model, file)
    algorithm = ALGORITHMS[default_algorithm(spaces)]
    agent: Agent[Any] = algorithm(env or spaces, **settings | {algorithm._network_role: model})
    if given is not None:
        for variable, value in read_weights_for(model, file):
            variable.assign(value)
    return agent


def _spaces_of(model: keras.Model, file: Path) -> Spaces:
    inputs, outputs = getattr(model, "input_shape", None), getattr(model, "output_shape", None)
    if not (isinstance(inputs, tuple) and isinstance(outputs, tuple) and len(outputs) == 2):
        raise RunError(f"{file} is not a Q-network, with one input and a value for each action.")
    return Spaces(ArraySpec(inputs[1:], "float32"), DiscreteActions((outputs[1],), (0,)))
