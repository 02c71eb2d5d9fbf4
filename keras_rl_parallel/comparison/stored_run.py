"""What a run's folder says of how well it did. Reading it needs no TensorFlow."""

import dataclasses
from typing import Any

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.io.best_models import BestFiles
from keras_rl_parallel.io.model_file import metadata_if_valid
from keras_rl_parallel.io.run_folder import SWEEP_FILE, RunFolder
from keras_rl_parallel.training.checkpoint import newest_description


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """A run as its files have it.

    Attributes:
        terms: What its scores were earned on, or None if that is not stored.
        best: The logs of the best model's evaluation. Empty if it has no score from one.
    """

    folder: RunFolder
    algorithm: str
    env: str
    settings: dict[str, Any]
    steps: int
    seconds: float | None
    episodes: Array  # Each one's step and return.
    evaluations: list[dict[str, Any]]
    terms: Any
    best: dict[str, Any]

    @classmethod
    def read(cls, folder: RunFolder) -> "StoredRun":
        if (folder.path / SWEEP_FILE).is_file():
            raise RunError(f"{folder.path} is a sweep, whose report.html compares its own runs.")
        if not folder.holds_run:
            raise RunError(f"{folder.path} holds no run. Pass the folders that `fit` has made.")
        config, stored = folder.read_config(), newest_description(folder) or {}
        history, episodes = stored.get("history", {}), folder.read_returns()
        evaluations, scored_on = history.get("evaluations", []), stored.get("scored_on") or {}
        best = _best_evaluation(folder, stored, evaluations)
        cap = scored_on.get("cap") if best.get("capped") else None  # Or it has cut nothing.
        return cls(
            folder,
            algorithm=str((stored or config).get("algorithm", "")),
            env=str(config.get("env", scored_on.get("kind", ""))),
            settings=(stored or config).get("settings", {}) | config.get("env_kwargs", {}),
            steps=max(history.get("steps", 0), int(episodes[:, 0].max(initial=0))),
            seconds=history.get("seconds"),
            episodes=episodes,
            evaluations=evaluations,
            terms=(scored_on["eval_env"] or scored_on["env"], cap) if scored_on else None,
            best=best,
        )


def _best_evaluation(
    folder: RunFolder, stored: dict[str, Any], evaluations: list[dict[str, Any]]
) -> dict[str, Any]:
    """The best file may be newer than the checkpoint, or the run may write none."""
    ranks = [
        dict(zip(("step", "monitor", "score"), each[1:], strict=True))
        for each in stored.get("best", ())
    ]
    try:
        rank = metadata_if_valid(BestFiles(folder).find_best()).get("rank") or next(
            iter(ranks), None
        )
    except RunError:
        return max(evaluations, key=lambda logs: logs["mean"], default={})
    if not rank or rank["monitor"] != "evaluation":
        return {}
    own = [logs for logs in evaluations if logs["step"] == rank["step"]]
    unknown = {"step": rank["step"], "mean": rank["score"], "ci95": None, "returns": []}
    return min(own, key=lambda logs: abs(logs["mean"] - rank["score"]), default=unknown)
