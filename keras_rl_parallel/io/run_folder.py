"""The folder that a run writes to."""

import contextlib
import dataclasses
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import RunError, newer_format
from keras_rl_parallel.common.text import file_stem
from keras_rl_parallel.common.version import VERSION
from keras_rl_parallel.io.files import write_json

FORMAT_VERSION = 2
MODEL_FORMATS = ("keras", "h5")
_CONFIG = "config.json"
SWEEP_FILE = "sweep.json"
_RESULTS = (_CONFIG, SWEEP_FILE, "episodes.csv", "checkpoints", "best", "best.keras", "best.h5")


def new_paths(name: str) -> Iterator[Path]:
    """Names for a new folder under runs/, to be tried in turn."""
    base = Path("runs", f"{file_stem(name, 60)}-{time.strftime('%Y%m%d-%H%M%S')}").absolute()
    yield base
    yield from (base.with_name(f"{base.name}-{number}") for number in itertools.count(2))


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def episodes(self) -> Path:
        return self.path / "episodes.csv"

    @property
    def ranked(self) -> Path:
        return self.path / "best"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def faults(self) -> Path:
        return self.logs / "faults.jsonl"

    @property
    def holds_run(self) -> bool:
        """Not just any config.json: resuming must never overwrite another program's."""
        config = self.path / _CONFIG
        is_begun = config.is_file() and self.logs.is_dir() and not config.stat().st_size
        return is_begun or "format_version" in self.read_config() or self._has_checkpoints()

    @property
    def has_results(self) -> bool:
        """Whether it holds a best model or a finished episode."""
        has_episodes = self.episodes.is_file() and self.episodes.read_bytes().count(b"\n") > 1
        return has_episodes or any(self.best(format).exists() for format in MODEL_FORMATS)

    def read_returns(self) -> Array:
        """Each episode's step and return. The file may be growing, and end in half a line."""
        lines = self.episodes.read_bytes().split(b"\n")[1:-1] if self.episodes.is_file() else []
        with contextlib.suppress(ValueError):
            if lines:
                return np.loadtxt(lines, delimiter=",", usecols=(1, 3), ndmin=2)
        return np.zeros((0, 2))

    def _has_checkpoints(self) -> bool:
        return any(self.checkpoints.glob("[0-9]" * 6 + ".npz"))

    def read_config(self) -> dict[str, Any]:
        """Empty if there is none that can be read."""
        try:
            config = json.loads((self.path / _CONFIG).read_text(encoding="utf-8-sig"))
            is_newer = config["format_version"] > FORMAT_VERSION
        except (OSError, ValueError, KeyError, TypeError):
            return {}
        if is_newer:
            raise newer_format(self.path)
        return config

    @classmethod
    def at(cls, path: str | Path) -> "RunFolder":
        return cls(Path(path).expanduser().absolute())

    def best(self, format: str) -> Path:
        return self.path / f"best.{format}"

    @classmethod
    def claim(cls, path: Path) -> "RunFolder":
        """Make `path` this run's. Raises RunError if another run has it."""
        folder = cls.at(path)
        if not folder.try_claim():
            raise RunError(
                f"{path} already holds a run or files that one would overwrite. To go on with "
                "that run, pass `resume=True` (`--resume`); otherwise choose another `run_dir`."
            )
        return folder

    @classmethod
    def claim_new(cls, name: str) -> "RunFolder":
        """Claim a new folder under runs/."""
        folders = map(cls, new_paths(name))
        return next(folder for folder in folders if folder.try_claim())

    def write_config(self, config: dict[str, Any]) -> None:
        header = {"format_version": FORMAT_VERSION, "version": VERSION}
        write_json(self.path / _CONFIG, {**header, **config})

    def give_up(self) -> None:
        """Free the folder of a run that failed before its first step, but keep the logs."""
        with contextlib.suppress(OSError):
            for name in (_CONFIG, self.episodes.name):
                (self.path / name).unlink(missing_ok=True)

    def try_claim(self, marker: str = _CONFIG) -> bool:
        try:
            if any((self.path / name).exists() for name in _RESULTS):
                return False
            self.logs.mkdir(parents=True, exist_ok=True)
            # Exclusive creation settles a race between two runs.
            with contextlib.suppress(FileExistsError):
                (self.path / marker).touch(exist_ok=False)
                return True
            return False
        except OSError as error:
            raise RunError(
                f"Cannot use {self.path} as a run folder: {error.strerror}. "
                "Choose another `run_dir`, or None to write nothing."
            ) from None
