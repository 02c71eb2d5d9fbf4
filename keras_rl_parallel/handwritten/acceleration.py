"""`krp.accelerate`."""

from __future__ import annotations

from typing import Any, TypeVar

from keras_rl_parallel.common import internals
from keras_rl_parallel.common.backend import check_backend, keras
from keras_rl_parallel.handwritten.eager_calls import trace_direct_calls, trace_steps
from keras_rl_parallel.handwritten.fast_model import FastModel
from keras_rl_parallel.handwritten.parts import is_kind, keras_parts, name_of

Holder = TypeVar("Holder")


def accelerate(agent: Holder) -> Holder:
    """Make the Keras models that an object holds fast on small arrays, and return the object.

    Their `predict`, `predict_on_batch`, `fit`, `train_on_batch`, `get_weights` and `set_weights`
    then give the same results without Keras's set-up for each call, and print no progress bars.
    Direct calls of stock models and the steps of stock optimizers run as graphs.

    Args:
        agent: A Keras model, or any object that has some in its attributes or containers. Call
            this again after you replace one, as by `load_model`.
    """
    check_backend()
    parts = keras_parts(agent)
    layers = {name_of(place) or "model": it for place, it in parts.items() if is_kind(it, "Layer")}
    models = {name: layer for name, layer in layers.items() if isinstance(layer, keras.Model)}
    if not models:
        is_keras_2 = bool(layers) and not any(isinstance(x, keras.Layer) for x in layers.values())
        advice = (
            "Its models are of Keras 2. Import `keras`, not `tf_keras`."
            if is_keras_2
            else "Build them first, and keep them in its attributes, as in `self.model = ...`."
        )
        raise ValueError(f"Found no Keras model in this {type(agent).__name__}. {advice}")
    for name, model in [*models.items()]:
        # An agent may itself be a model that holds its networks.
        if not internals.graph_of(model):
            inner = vars(model).items()
            models |= {
                f"{name}.{key}": it
                for key, it in inner
                if isinstance(it, keras.Model) and key[0] != "_"
            }
    for name, model in models.items():
        accelerate_model(model, name)
    for optimizer in [*parts.values(), *(getattr(m, "optimizer", None) for m in models.values())]:
        if isinstance(optimizer, keras.Optimizer):
            trace_steps(optimizer)
    return agent


def accelerate_model(model: Any, name: str) -> None:
    if not FastModel.of(model):
        FastModel(model, name).install()
        trace_direct_calls(model)
