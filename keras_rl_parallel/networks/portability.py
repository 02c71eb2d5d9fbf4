"""What it will take to load a model's file, given that loading never runs stored code."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from keras_rl_parallel.common import internals
from keras_rl_parallel.common.backend import keras

_FUNCTION_ATTRIBUTES = (
    "activation",
    *(
        f"{w}_{kind}"
        for w in ("kernel", "bias")
        for kind in ("initializer", "regularizer", "constraint")
    ),
)


def architecture_of(model: keras.Model) -> dict[str, Any] | None:
    """The model's config as JSON, or None if a layer cannot describe itself."""
    try:
        return json.loads(json.dumps(keras.saving.serialize_keras_object(model)))
    except (NotImplementedError, TypeError, ValueError):
        return None


def custom_parts(model: keras.Model) -> list[str]:
    names = []
    for layer in internals.all_layers(model):
        for part in [layer, *(getattr(layer, name, None) for name in _FUNCTION_ATTRIBUTES)]:
            named: Any = part if hasattr(part, "__name__") else type(part)
            is_stock = named.__module__.startswith("keras.") and named is not keras.layers.Lambda
            if part is not None and not is_stock:
                names.append(named.__name__)
    return list(dict.fromkeys(names))


def loading_advice(models: Mapping[str, keras.Model]) -> str:
    """What `krp.load` will need for these models, by role. Empty if they are of stock layers."""
    names, needs = [], []
    for role, model in models.items():
        if parts := custom_parts(model):
            holds_code = any(name == "Lambda" or not name.isidentifier() for name in parts)
            if holds_code or architecture_of(model) is None:
                needs.append(f"{role}=the_function_that_builds_it")
            else:
                names += parts
    if names:
        pairs = ", ".join(f'"{name}": {name}' for name in dict.fromkeys(names))
        needs.append(f"custom_objects={{{pairs}}}")
    if not needs:
        return ""
    parts = [*dict.fromkeys(name for model in models.values() for name in custom_parts(model))]
    return (
        f"The network has code of its own ({', '.join(parts)}), which loading never takes from a "
        f"file. To load a saved model, call `krp.load(path, env, {', '.join(needs)})`. "
        "`resume=True` needs nothing more."
    )
