"""A run's best models as files: best/ with its index, and best.keras or best.h5.

The note in each file has a `rank`, which holds its score and shows that a run wrote it. The index
is only a view of those. Files without a rank are the user's, and are never removed or replaced.
"""

import contextlib
import filecmp
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.learner.weights import Snapshot
from keras_rl_parallel.storage.atomic import remove_matching, replacing, set_aside, write_json
from keras_rl_parallel.storage.model_file import note_if_whole
from keras_rl_parallel.storage.ranking import Candidate, Ranking
from keras_rl_parallel.storage.run_folder import MODEL_FORMATS, RunFolder

_RANKED = re.compile(r"step-\d+-update-\d+\.(keras|h5)")
_INDEX = "index.json"
# Writes a candidate's model to a path, with a rank for its note.
Save = Callable[[Candidate, Path, dict[str, Any]], None]


class BestFiles:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._has_kept_earlier = False
        self._written: dict[Path, Candidate] = {}

    def add_to(self, ranking: Ranking, read: Callable[[Path], Snapshot]) -> None:
        """Rank the folder's models too, as some may be newer than the last checkpoint."""
        known = {(c.step, c.monitor, c.score) for c in ranking.candidates}
        ranks, newest = self._ranks(), max((c.step for c in ranking.candidates), default=0)
        k = max(len(ranks), len(ranking.candidates))
        for path, rank in sorted(ranks.items(), key=lambda entry: entry[1]["step"]):
            described = rank["step"], rank["monitor"], rank["score"]
            is_of_earlier_env = rank.get("env") != ranking.env and rank["step"] < newest
            if described not in known and not (is_of_earlier_env and "env" in rank):
                with contextlib.suppress(RunError):
                    candidate = Candidate(read(path), *described)
                    if rank.get("env", ranking.env) != ranking.env:
                        ranking.restart(rank["env"])
                    ranking.offer(candidate, k)

    def write(self, ranking: Ranking, format: str, threshold: float | None, save: Save) -> None:
        """Bring the files up to date, in an order that leaves the index true after a crash."""
        best, best_path = ranking.candidates[0], self._folder.best(format)
        files = self._listed(ranking, format, threshold)
        if not self._is_written(best_path, best):
            self._make_way(best_path, ranking.env)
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
                other.unlink(missing_ok=True)
        remove_matching(self._folder.ranked, _RANKED, [path.name for path in files])
        self._written = files | {best_path: best}

    def are_whole(self, ranking: Ranking, format: str, threshold: float | None) -> bool:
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
    ) -> dict[Path, Candidate]:
        return {
            self._folder.ranked / f"step-{c.step}-update-{c.snapshot.updates}.{format}": c
            for c in ranking.candidates
            if threshold is None or (c.score is not None and c.score >= threshold)
        }

    def _is_written(self, path: Path, candidate: Candidate) -> bool:
        return self._written.get(path) is candidate and path.is_file()

    def _make_way(self, best_path: Path, env: str | None) -> None:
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
        note = note_if_whole(path)
        if note.get("format_version") != 1:
            return note.get("rank")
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


def _rank_of(candidate: Candidate, ranking: Ranking) -> dict[str, Any]:
    described = {"step": candidate.step, "monitor": candidate.monitor, "score": candidate.score}
    return described | {"env": ranking.env}


def _index_of(files: dict[Path, Candidate]) -> list[dict[str, Any]]:
    return [
        {"file": path.name, "score": c.score, "step": c.step, "monitor": c.monitor}
        for path, c in files.items()
    ]
