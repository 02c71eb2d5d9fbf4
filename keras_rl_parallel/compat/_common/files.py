"""Saving and loading under whatever names the older programs use."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from keras_rl_parallel.learner.runtime import keras
from keras_rl_parallel.storage.weights_file import read_weights_for

Name = str | os.PathLike[str]


def load_all_or_none(models: Sequence[keras.Model], paths: Sequence[Path]) -> None:
    pairs = zip(models, paths, strict=True)
    for variable, value in [
        pair for model, path in pairs for pair in read_weights_for(model, path)
    ]:
        variable.assign(value)
