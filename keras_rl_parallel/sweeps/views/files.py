"""Keeps the files that show a sweep up to date. None of them is worth ending it for."""

import contextlib
import shutil
import sqlite3
import warnings
from collections.abc import Iterator

from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.common.text import file_stem
from keras_rl_parallel.storage.atomic import replacing
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.ranking import winners
from keras_rl_parallel.sweeps.records import SweepRecord
from keras_rl_parallel.sweeps.space import Space
from keras_rl_parallel.sweeps.views import report
from keras_rl_parallel.sweeps.views.hparams import HParamsWriter
from keras_rl_parallel.sweeps.views.leaderboard import as_csv, best_model
from keras_rl_parallel.sweeps.views.study import write_studies


class Publisher:
    def __init__(self, folder: SweepFolder, space: Space) -> None:
        self._folder = folder
        self._space = space
        self._hparams = HParamsWriter(folder.path / "hparams")
        self._has_warned: set[str] = set()

    def leaderboard(self, record: SweepRecord) -> None:
        self._write_text("leaderboard.csv", as_csv(record, self._folder))

    def everything(self, record: SweepRecord) -> None:
        self.leaderboard(record)
        with self._or_warn("best models"):
            self._copy_winners(record)
        self._write_text(self._folder.report.name, report.page(record, self._folder))
        with self._or_warn("hparams"):
            self._hparams.write(record)
        with self._or_warn("study.db"):
            write_studies(record, self._space, self._folder.path / "study.db")

    def _copy_winners(self, record: SweepRecord) -> None:
        envs, root = record.terms["envs"], self._folder.path
        leaders = winners(record, envs, 1)
        stems = [file_stem(env, 60) for env in envs]
        is_clash = len({stem.lower() for stem in stems if stem}) < len(envs)
        for place, leader in enumerate(leaders):
            model, number = best_model(leader, self._folder), envs.index(leader.env)
            assert model is not None
            stem = f"{number}-{stems[number]}" if is_clash else stems[number]
            names = [f"best/{stem}"] if len(envs) > 1 else []
            names += ["best"] if not place and (len(envs) == 1 or record.terms["score"]) else []
            for name in names:
                with replacing(root / f"{name}{model.suffix}") as temporary:
                    shutil.copyfile(model, temporary)

    def _write_text(self, name: str, text: str) -> None:
        with self._or_warn(name), replacing(self._folder.path / name) as temporary:
            temporary.write_bytes(text.encode(errors="replace"))

    @contextlib.contextmanager
    def _or_warn(self, name: str) -> Iterator[None]:
        try:
            yield
        except (RunError, OSError, sqlite3.Error) as error:
            if name not in self._has_warned:
                self._has_warned.add(name)
                warnings.warn(f"The sweep goes on without updating {name}: {error}", stacklevel=1)
