"""Keeps the files that show a sweep up to date. None of them is worth ending it for."""

import contextlib
import shutil
import sqlite3
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.common.text import file_stem
from keras_rl_parallel.io.events import EventFile
from keras_rl_parallel.io.files import remove, replacing
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.ranking import score_of, standings, winners
from keras_rl_parallel.sweeps.records import Candidate, SweepRecord
from keras_rl_parallel.sweeps.space import Space, as_param, quiet_optuna
from keras_rl_parallel.sweeps.views import report
from keras_rl_parallel.sweeps.views.leaderboard import as_csv, best_model

_METRICS = ("score", "score_ci95", "score_random", "steps")  # TensorBoard sorts them by name.
_STATES = {
    "training": "RUNNING",
    "finished": "COMPLETE",
    "dropped": "PRUNED",
    "undecided": "PRUNED",
}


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


class HParamsWriter:
    """Writes TensorBoard's HParams view, with a session for each candidate that has changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: dict[str, object] = {}

    def write(self, record: SweepRecord) -> None:
        from tensorboard.plugins.hparams import api_pb2

        scored = [
            s for env in record.profiles for s in standings(record, env) if s.score is not None
        ]
        sessions = {
            each.candidate.name: {"agent": each.candidate.agent, "env": each.candidate.env}
            | {name: as_param(value) for name, value in each.candidate.latest_settings.items()}
            for each in scored
        }
        kinds: dict[str, int] = {}
        for name, value in (pair for session in sessions.values() for pair in session.items()):
            kind = _kind(api_pb2, value)
            kinds[name] = kind if kinds.get(name, kind) == kind else api_pb2.DATA_TYPE_STRING
        for session in sessions.values():
            texts = (name for name in session if kinds[name] == api_pb2.DATA_TYPE_STRING)
            session.update({name: str(session[name]) for name in texts})
        for each in scored:
            candidate, session = each.candidate, sessions[each.candidate.name]
            values = each.score, each.ci95, record.profiles[candidate.env].random_score
            metrics = zip(_METRICS, [*values, candidate.steps], strict=True)
            scalars = {f"sweep/{name}": value for name, value in metrics if value is not None}
            if self._written.get(candidate.name) != (session, scalars):
                self._written[candidate.name] = session, scalars
                self._write_session(candidate.name, session, scalars, candidate.steps)

    def _write_session(
        self, name: str, session: dict[str, Any], scalars: dict[str, float], steps: int
    ) -> None:
        # TensorBoard takes a run's settings from its first file, so the earlier files must go.
        earlier = list((self._folder / name).glob("events.out.*"))
        file = EventFile(self._folder / name)
        file.hparams(session, name)
        file.scalars(scalars, steps)
        file.flush()
        for path in earlier:
            remove(path)


def _kind(api: Any, value: Any) -> int:
    if isinstance(value, bool):
        return api.DATA_TYPE_BOOL
    return api.DATA_TYPE_FLOAT64 if isinstance(value, int | float) else api.DATA_TYPE_STRING


def write_studies(record: SweepRecord, space: Space, file: Path) -> None:
    """Write the record as Optuna studies, one for each env, for Optuna's dashboard and plots.

    They are built in memory and copied in one transaction, so a dashboard may have the file open.
    """
    from sqlalchemy.pool import StaticPool

    with (
        quiet_optuna() as optuna,
        contextlib.closing(sqlite3.connect(":memory:")) as memory,
    ):
        engine = {"creator": lambda: memory, "poolclass": StaticPool}
        storage = optuna.storages.RDBStorage("sqlite://", engine, skip_compatibility_check=True)
        for env in record.profiles:
            study = optuna.create_study(storage=storage, study_name=env, direction="maximize")
            entered = [candidate for candidate in record.of_env(env) if candidate.trials]
            study.add_trials([_trial(optuna, record, space, each) for each in entered])
        storage.remove_session()
        try:
            with contextlib.closing(sqlite3.connect(file)) as disk:
                disk.execute("PRAGMA schema_version")  # `backup` would wait for a lock for ever.
                memory.backup(disk)
        except sqlite3.OperationalError:  # The mount has no locks.
            with replacing(file) as temporary:
                temporary.write_bytes(memory.serialize())


def _trial(optuna: Any, record: SweepRecord, space: Space, candidate: Candidate) -> Any:
    params = {name: as_param(value) for name, value in candidate.settings.items()}
    distributions = {name: space.distribution(name) for name in params}
    if len(agents := list(record.terms["agents"])) > 1 or not params:
        params["agent"] = candidate.agent
        distributions["agent"] = optuna.distributions.CategoricalDistribution(agents)
    state = _STATES.get(candidate.status, "FAIL")
    return optuna.trial.create_trial(
        state=optuna.trial.TrialState[state],
        value=score_of(candidate) if state in ("COMPLETE", "PRUNED") else None,
        params=params,
        distributions=distributions,
        intermediate_values={int(steps): score for steps, score in candidate.progress},
        user_attrs={
            "number": candidate.number,
            "steps": candidate.steps,
            "parent": candidate.parent,
        },
    )
