"""How keras-rl's agents save and load their weights."""

from __future__ import annotations

import abc
import warnings
from collections.abc import Sequence
from pathlib import Path

from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.common.settings import as_path
from keras_rl_parallel.compat._common.models import Name
from keras_rl_parallel.compat._common.old_files import load_all_or_none
from keras_rl_parallel.io.weights_file import write_weights_file


class WeightFiles(abc.ABC):
    @property
    @abc.abstractmethod
    def _saved_models(self) -> Sequence[keras.Model]:
        """With their latest weights."""

    @property
    def layers(self) -> list[keras.Layer]:
        return [layer for model in self._saved_models for layer in model.layers]

    def save_weights(self, filepath: Name, overwrite: bool = False) -> None:
        """Write the online networks. Without `overwrite`, it asks before replacing a file."""
        path = as_path(filepath)
        is_free = overwrite or not any(file.exists() for file in self._files(path))
        if chosen := path if is_free else _asked_where(path):
            for model, file in zip(self._saved_models, self._files(chosen), strict=True):
                write_weights_file(model, file)

    def load_weights(self, filepath: Name) -> None:
        """Read what any version of keras-rl saved, into the online and the target networks."""
        load_all_or_none(self._saved_models, self._files(as_path(filepath)))
        self._copy_to_targets()

    def _files(self, path: Path) -> list[Path]:
        """One for each model."""
        return [path]

    def _copy_to_targets(self) -> None:  # noqa: B027
        """For an agent that has some."""


def _asked_where(path: Path) -> Path | None:
    try:
        return path if input(f"{path} exists. Overwrite it? [y/n] ").lower()[:1] == "y" else None
    except (EOFError, OSError):  # Nobody is there, and neither set of weights should be lost.
        number = 1
        while any(path.parent.glob(f"new{number}_*")):
            number += 1
        beside = path.with_name(f"new{number}_{path.name}")
        warnings.warn(
            f"{path} exists, so the weights are saved as {beside}. Pass `overwrite=True`.",
            stacklevel=1,
        )
        return beside
