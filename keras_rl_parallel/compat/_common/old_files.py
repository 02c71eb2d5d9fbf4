"""Lets a tutorial's own `save` and `load` work, though Keras 3 has changed its files."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_rl_parallel.common.backend import keras, suppressed_logging
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.common.settings import as_path
from keras_rl_parallel.io import model_file
from keras_rl_parallel.io.files import built_locally
from keras_rl_parallel.io.weights_file import read_weights_for, write_weights_file
from keras_rl_parallel.learner.optimizers import new_optimizer
from keras_rl_parallel.networks.weights import beside


def load_all_or_none(models: Sequence[keras.Model], paths: Sequence[Path]) -> None:
    pairs = zip(models, paths, strict=True)
    for variable, value in [pair for each in pairs for pair in read_weights_for(*each)]:
        with beside([variable]):
            variable.assign(value)


def keep_old_file_calls(model: keras.Model) -> None:
    """Its weights may then have any name, and an .h5 of it is one that `load_model` takes."""
    stock = type(model)

    def save(filepath: Any, *arguments: Any, **options: Any) -> None:
        if arguments or options or (path := as_path(filepath)).suffix != ".h5":
            stock.save(model, filepath, *arguments, **options)
            return
        with built_locally(path) as temporary, suppressed_logging():
            stock.save(model, temporary)
            with contextlib.suppress(RunError):  # It has code of the user's own.
                _compiled_like(model, model_file.read_model(temporary, None)).save(temporary)

    def save_weights(filepath: Any, overwrite: bool = True, **options: Any) -> None:
        if options or not overwrite or str(filepath).endswith(".weights.h5"):
            stock.save_weights(model, filepath, overwrite, **options)
        else:
            write_weights_file(model, as_path(filepath))

    def load_weights(filepath: Any, *arguments: Any, **options: Any) -> None:
        if arguments or options:
            stock.load_weights(model, filepath, *arguments, **options)
        else:
            load_all_or_none([model], [as_path(filepath)])

    vars(model).update(save=save, save_weights=save_weights, load_weights=load_weights)


def _compiled_like(model: keras.Model, rebuilt: keras.Model) -> keras.Model:
    """`rebuilt` has no dueling `Lambda`. Keras cannot read back a loss's short name, like "mse"."""
    if getattr(model, "optimizer", None):
        loss = keras.losses.get(model.loss) if isinstance(model.loss, str) else model.loss
        rebuilt.compile(new_optimizer(model.optimizer), loss)
    return rebuilt
