"""An agent's model files: the Keras model, and beside it whatever else training goes on from."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_rl_parallel.agents.live_model import LiveModel, uncompiled
from keras_rl_parallel.agents.portability import architecture_of, custom_parts
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.learner.runtime import keras
from keras_rl_parallel.learner.weights import Snapshot, read_weights
from keras_rl_parallel.storage import model_file


def save_agent(
    live: LiveModel,
    models: Mapping[str, keras.Model],
    weights: Array,
    note: dict[str, Any],
    path: Path,
) -> None:
    """`models` are by their argument's name. `weights` are all but those of the targets."""
    with live.holding(weights):
        if path.name.endswith(".weights.h5"):
            model_file.write_weights_only(live.model, path)
            return
        model = live.saved_model
        is_stock = not custom_parts(model)
        note = note | {"wraps_network": live.saved_model_wraps_network}
        if "critic" in models and len(weights) > live.size:
            note["critic"] = architecture_of(uncompiled(models["critic"])) or {}
        model_says_all = is_stock and not note["wraps_network"] and "critic" not in note
        model_file.write_model(
            model if is_stock or architecture_of(model) else None,
            path,
            note,
            None if model_says_all else weights,
        )


def read_snapshot(path: Path, model: keras.Model | None = None) -> Snapshot:
    """`model` is the file's own, if that is loaded already."""
    updates = (model_file.read_note(path) or {}).get("updates", 0)
    weights = model_file.read_flat_weights(path)
    if weights is None:
        weights = read_weights((model or model_file.read_model(path, None)).weights)
    return Snapshot(weights, updates)
