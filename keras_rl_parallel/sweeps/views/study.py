"""The sweep as Optuna studies, one for each env, for Optuna's dashboard and plots.

The record is the truth. The database follows it, and can be made from it again.
"""

import contextlib
import sqlite3
from pathlib import Path
from typing import Any

from keras_rl_parallel.storage.atomic import replacing
from keras_rl_parallel.sweeps.ranking import score_of
from keras_rl_parallel.sweeps.records import Candidate, SweepRecord
from keras_rl_parallel.sweeps.space import Space, as_param, quiet_optuna

_STATES = {
    "training": "RUNNING",
    "finished": "COMPLETE",
    "dropped": "PRUNED",
    "undecided": "PRUNED",
}


def write_studies(record: SweepRecord, space: Space, file: Path) -> None:
    """Built in memory and copied in one transaction, so a dashboard may have the file open."""
    from sqlalchemy.pool import StaticPool

    with (
        quiet_optuna() as optuna,
        contextlib.closing(sqlite3.connect(":memory:")) as memory,
    ):
        engine = {"creator": lambda: memory, "poolclass": StaticPool}
        storage = optuna.storages.RDBStorage("sqlite://", engine, skip_compatibility_check=True)
        for env in record.arenas:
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
