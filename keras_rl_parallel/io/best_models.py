"""A run's best models: their ranking, and their files in best/ and as best.keras or best.h5.

The metadata of each file has a `rank`, which holds its score and shows that a run wrote it. The
index is only a view of those. Files with no rank are the user's, and are never removed or replaced.
"""

import contextlib
import dataclasses
import filecmp
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.io.files import remove, remove_matching, replacing, set_aside, write_json
from keras_rl_parallel.io.model_file import metadata_if_valid, read_snapshot
from keras_rl_parallel.io.run_folder import MODEL_FORMATS, RunFolder
from keras_rl_parallel.networks.weights import Snapshot

# Scores of different kinds cannot be compared; a more trustworthy kind replaces a lesser one.
MONITORS = ("last", "average_return", "evaluation")
_RANKED = re.compile(r"step-\d+-update-\d+\.(keras|h5)")
_INDEX = "index.json"


@dataclasses.dataclass(frozen=True, eq=False)
class RankedModel:
    """Weights with their score, and with the kind of score that it is."""

    snapshot: Snapshot
    step: int
    monitor: str
    score: float | None = None


# Writes a candidate's model to a path, with a rank for its metadata.
Save = Callable[[RankedModel, Path, dict[str, Any]], None]


class Ranking:
    """The best weights of a run, in the order of their scores."""

    def __init__(self) -> None:
        self.candidates: list[RankedModel] = []  # Best first.
        self.env: str | None = None  # A digest of the env that the scores were earned on.
        self.first_episode = 0  # Earlier ones were played on another env.

    def restart(self, env: str | None, first_episode: int = 0) -> None:
        """Drop the candidates, whose scores do not compare with those to come."""
        self.candidates, self.env, self.first_episode = [], env, first_episode

    def offer(self, new: RankedModel, k: int) -> bool:
        """Rank a candidate, and say whether it is kept. Of equal scores, the later one wins."""
        trust = MONITORS.index(new.monitor)
        if any(MONITORS.index(old.monitor) > trust for old in self.candidates):
            return False
        rivals = (
            [] if new.score is None else [c for c in self.candidates if c.monitor == new.monitor]
        )
        self.candidates = []
        for candidate in sorted([new, *rivals], key=lambda candidate: -(candidate.score or 0)):
            if not any(_is_same_model(candidate, better) for better in self.candidates):
                self.candidates.append(candidate)
        del self.candidates[k:]
        return new in self.candidates


def _is_same_model(one: RankedModel, other: RankedModel) -> bool:
    """Two from the same step and update count as one too, as they would share a file."""
    is_same_moment = (one.step, one.snapshot.updates) == (other.step, other.snapshot.updates)
    return one.snapshot is other.snapshot or is_same_moment


class BestFiles:
    """Keeps the files of a folder in line with a ranking."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._has_kept_earlier = False
        self._written: dict[Path, RankedModel] = {}

    def add_to(self, ranking: Ranking) -> None:
        """Rank the folder's models too, as some may be newer than the last checkpoint."""
        known = {(c.step, c.monitor, c.score) for c in ranking.candidates}
        ranks, newest = self._ranks(), max((c.step for c in ranking.candidates), default=0)
        k = max(len(ranks), len(ranking.candidates))
        for path, rank in sorted(ranks.items(), key=lambda entry: entry[1]["step"]):
            described = rank["step"], rank["monitor"], rank["score"]
            is_of_earlier_env = rank.get("env") != ranking.env and rank["step"] < newest
            if described not in known and not (is_of_earlier_env and "env" in rank):
                with contextlib.suppress(RunError):
                    candidate = RankedModel(read_snapshot(path), *described)
                    if rank.get("env", ranking.env) != ranking.env:
                        ranking.restart(rank["env"])
                    ranking.offer(candidate, k)

    def write(self, ranking: Ranking, format: str, threshold: float | None, save: Save) -> None:
        """Bring the files up to date, in an order that leaves the index true after a crash."""
        best, best_path = ranking.candidates[0], self._folder.best(format)
        files = self._listed(ranking, format, threshold)
        if not self._is_written(best_path, best):
            self._preserve_existing(best_path, ranking.env)
        for path, candidate in (files | {best_path: best}).items():
            if not self._is_written(path, candidate):
                twin = next((p for p in files if p != path and files[p] is candidate), None)
                if twin:
                    with replacing(path) as temporary:
                        shutil.copyfile(twin, temporary)
                else:
                    save(candidate, path, _rank_of(candidate, ranking))
                self._written[path] = candidate
        write_json(self._folder.ranked / _INDEX, _index_of(files))
        for other in {*map(self._folder.best, MODEL_FORMATS)} - {best_path}:
            if self._rank_in(other):
                remove(other)
        remove_matching(self._folder.ranked, _RANKED, [path.name for path in files])
        self._written = files | {best_path: best}

    def are_intact(self, ranking: Ranking, format: str, threshold: float | None) -> bool:
        files = self._listed(ranking, format, threshold)
        paths = [*files, self._folder.best(format)]
        return all(map(self._rank_in, paths)) and self._read_index() == _index_of(files)

    def find_best(self) -> Path:
        """The best model that is whole."""
        ranks = self._ranks()
        ranked = sorted(ranks, key=lambda path: (ranks[path]["score"] or 0, ranks[path]["step"]))
        named = [path for path in map(self._folder.best, MODEL_FORMATS) if path.is_file()]
        for path in [*filter(self._rank_in, named), *reversed(ranked), *named]:
            return path
        raise RunError(
            f"{self._folder.path} has no best.keras or best.h5. Pass a run's folder or model."
        )

    def _listed(
        self, ranking: Ranking, format: str, threshold: float | None
    ) -> dict[Path, RankedModel]:
        return {
            self._folder.ranked / f"step-{c.step}-update-{c.snapshot.updates}.{format}": c
            for c in ranking.candidates
            if threshold is None or (c.score is not None and c.score >= threshold)
        }

    def _is_written(self, path: Path, candidate: RankedModel) -> bool:
        return self._written.get(path) is candidate and path.is_file()

    def _preserve_existing(self, best_path: Path, env: str | None) -> None:
        """Keep a file of the user's, and the model that was best on an earlier env."""
        if not best_path.exists():
            return
        if not (rank := self._rank_in(best_path)):
            set_aside(best_path, "is not as this run wrote it")
        # Only once if it was never evaluated, as a callback may change the env in every episode.
        elif rank.get("env") not in (None, env) and (
            rank["monitor"] == "evaluation" or not self._has_kept_earlier
        ):
            kept = self._folder.ranked / f"earlier-env-step-{rank['step']}{best_path.suffix}"
            with replacing(kept) as temporary:
                shutil.copyfile(best_path, temporary)
            self._has_kept_earlier = True

    def _ranks(self) -> dict[Path, dict[str, Any]]:
        paths = (path for path in self._folder.ranked.glob("*") if _RANKED.fullmatch(path.name))
        return {path: rank for path in paths if (rank := self._rank_in(path))}

    def _rank_in(self, path: Path) -> dict[str, Any] | None:
        """Format 1 has ranks only in the index, and its best.keras is a copy of a listed file."""
        metadata = metadata_if_valid(path)
        if metadata.get("format_version") != 1:
            return metadata.get("rank")
        with contextlib.suppress(KeyError, TypeError):
            for entry in self._read_index():
                listed = self._folder.ranked / Path(entry["file"]).name
                if listed.is_file() and filecmp.cmp(listed, path, shallow=False):
                    return {name: entry[name] for name in ("step", "monitor", "score")}
        return None

    def _read_index(self) -> Any:
        try:
            return json.loads((self._folder.ranked / _INDEX).read_text(encoding="utf-8-sig"))
        except (OSError, ValueError):
            return None


def _rank_of(candidate: RankedModel, ranking: Ranking) -> dict[str, Any]:
    described = {"step": candidate.step, "monitor": candidate.monitor, "score": candidate.score}
    return described | {"env": ranking.env}


def _index_of(files: dict[Path, RankedModel]) -> list[dict[str, Any]]:
    return [
        {"file": path.name, "score": c.score, "step": c.step, "monitor": c.monitor}
        for path, c in files.items()
    ]
