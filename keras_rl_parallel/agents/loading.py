"""`krp.load`: an agent from a saved model or a run folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from keras_rl_parallel.agents.base import Agent
from keras_rl_parallel.agents.config import from_json
from keras_rl_parallel.agents.d3qn import D3QN
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.common.settings import PATH
from keras_rl_parallel.envs.source import EnvSource, InspectedEnv
from keras_rl_parallel.envs.spaces import ActionSpec, ObservationSpec, Spaces
from keras_rl_parallel.learner.runtime import keras
from keras_rl_parallel.storage.checkpoints import CheckpointFiles
from keras_rl_parallel.storage.model_file import read_model, read_note
from keras_rl_parallel.storage.run_folder import RunFolder
from keras_rl_parallel.training.checkpoint import newest_description

ALGORITHMS: dict[str, type[D3QN]] = {"d3qn": D3QN}


def load(
    path: str | os.PathLike[str],
    env: Any = None,
    *,
    custom_objects: dict[str, Any] | None = None,
    **settings: Any,
) -> Agent[Any]:
    """Make an agent from a saved model or a run folder. No code stored in them is run.

    From a model, the agent keeps the settings and its place in the schedules, and starts with an
    empty replay and a fresh optimizer. From a folder, it is the run at its last checkpoint, and
    trains on in that folder; `restore_best` gives its best weights.

    Args:
        path: A .keras or .h5 file, or a run folder.
        env: The env, in any form that an agent takes. `predict` works without one.
        custom_objects: Classes that the file names, as for `keras.models.load_model`.
        **settings: Override the stored settings. `seed` and `strategy` are taken too.
    """
    file = Path(PATH.check("path", path)).expanduser()
    folder = RunFolder.at(file) if file.is_dir() else None
    saved = folder and newest_description(folder)
    if folder:
        file = CheckpointFiles(folder.checkpoints).model if saved else folder.find_best()
    note = read_note(file) or {"algorithm": "D3QN", "settings": {}, "steps": 0, "updates": 0}
    if saved:
        note["settings"] = saved["settings"]
    try:
        algorithm = ALGORITHMS[note["algorithm"].lower()]
        spaces = Spaces.from_dict(note["spaces"]) if "spaces" in note else None
        stored = {k: v for k, v in note["settings"].items() if k not in settings}
        steps, updates = int(note["steps"]), int(note["updates"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise RunError(f"The settings stored in {file} are damaged: {error!r}.") from None

    for name in algorithm._network_settings:
        if name in settings:
            raise ValueError(f"`{name}` shapes a new network, so it cannot change a saved one.")

    inspected = None if env is None else EnvSource.of(env).inspect()
    if inspected and spaces and not inspected.spaces.fits(spaces):
        raise RunError(
            f"{file} was trained for {spaces}, but {inspected.source.name} has "
            f"{inspected.spaces}. Pass the env that it was trained on."
        )
    model = read_model(file, custom_objects)
    if not isinstance(settings.get("optimizer", ""), str):
        stored.pop("learning_rate", None)
    # Set apart, because a stored batch size may be rounded to fit this machine's replicas.
    batch_size = stored.pop("batch_size", None)
    if saved and spaces and not inspected:
        # Restoring needs only the env's spaces.
        inspected = InspectedEnv(EnvSource(None, ""), spaces, None)
    agent = algorithm(
        inspected or spaces or _spaces_of(model, file),
        model=model,
        **{**from_json(stored, custom_objects), **settings},
    )
    agent._resume(steps, updates, note.get("horizon"), batch_size)
    if folder and saved:
        agent._restore(folder)
        agent._env = None if env is None else inspected
    return agent


def _spaces_of(model: keras.Model, file: Path) -> Spaces:
    """For a Q-network that other code saved."""
    inputs, outputs = getattr(model, "input_shape", None), getattr(model, "output_shape", None)
    if not (isinstance(inputs, tuple) and isinstance(outputs, tuple) and len(outputs) == 2):
        raise RunError(f"{file} is not a Q-network, with one input and a value for each action.")
    return Spaces(ObservationSpec(inputs[1:], "float32"), ActionSpec(outputs[1]))
