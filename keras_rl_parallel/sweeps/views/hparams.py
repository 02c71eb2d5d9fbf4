"""TensorBoard's HParams view: a session for each candidate."""

from pathlib import Path
from typing import Any

from keras_rl_parallel.storage.events import EventFile
from keras_rl_parallel.sweeps.ranking import standings
from keras_rl_parallel.sweeps.records import SweepRecord
from keras_rl_parallel.sweeps.space import as_param

_METRICS = ("score", "score_ci95", "score_random", "steps")  # TensorBoard sorts them by name.


class HParamsWriter:
    """Adds a file only for what has changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: dict[str, object] = {}

    def write(self, record: SweepRecord) -> None:
        from tensorboard.plugins.hparams import api_pb2

        scored = [s for env in record.arenas for s in standings(record, env) if s.score is not None]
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
            values = each.score, each.ci95, record.arenas[candidate.env].random_score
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
            path.unlink(missing_ok=True)


def _kind(api: Any, value: Any) -> int:
    if isinstance(value, bool):
        return api.DATA_TYPE_BOOL
    return api.DATA_TYPE_FLOAT64 if isinstance(value, int | float) else api.DATA_TYPE_STRING
