"""The best weights of a run, in memory and as files."""

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Callable
from pathlib import Path

from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.learner.weights import Snapshot
from keras_rl_parallel.storage.atomic import replacing, write_json
from keras_rl_parallel.storage.run_folder import MODEL_FORMATS, RunFolder

# Scores of different kinds cannot be compared; a more trustworthy kind replaces a lesser one.
MONITORS = ("last", "average_return", "evaluation")


@dataclasses.dataclass(frozen=True, eq=False)
class Candidate:
    snapshot: Snapshot
    step: int
    monitor: str
    score: float | None = None


class Ranking:
    def __init__(self) -> None:
        self.candidates: list[Candidate] = []  # Best first.
        self.is_outdated = False  # Evaluation has changed, so the next score starts anew.
        self._files: dict[Candidate, Path] = {}
        self._best_file: tuple[Candidate, Path] | None = None

    @property
    def best_file(self) -> Path | None:
        return self._best_file[1] if self._best_file else None

    def offer(self, new: Candidate, k: int) -> bool:
        """Rank a candidate, and say whether it is kept. Of equal scores, the later one wins."""
        trust = MONITORS.index(new.monitor)
        if any(MONITORS.index(old.monitor) > trust for old in self.candidates):
            return False
        if self.is_outdated and new.monitor == "evaluation":
            self.candidates, self.is_outdated = [], False
        rivals = (
            [] if new.score is None else [c for c in self.candidates if c.monitor == new.monitor]
        )
        ranked = sorted([new, *rivals], key=lambda candidate: -(candidate.score or 0))
        distinct: dict[Snapshot, Candidate] = {}
        for candidate in ranked:
            distinct.setdefault(candidate.snapshot, candidate)
        self.candidates = list(distinct.values())[:k]
        return new in self.candidates

    def adopt_files(self, folder: RunFolder, read: Callable[[Path], Snapshot]) -> None:
        """Rank the folder's best models too: some may be newer than the last checkpoint."""
        known = {(c.step, c.monitor, c.score) for c in self.candidates}
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            index = json.loads((folder.ranked / "index.json").read_text(encoding="utf-8"))
            k = max(len(index), len(self.candidates))
            for entry in reversed(index):
                described = entry["step"], entry["monitor"], entry["score"]
                with contextlib.suppress(RunError):
                    if described not in known:
                        snapshot = read(folder.ranked / Path(entry["file"]).name)
                        self.offer(Candidate(snapshot, *described), k)

    def write(
        self,
        folder: RunFolder,
        format: str,
        threshold: float | None,
        save: Callable[[Candidate, Path], None],
    ) -> None:
        """Bring the files up to date, in an order that leaves the index true after a crash."""
        listed = [
            candidate
            for candidate in self.candidates
            if threshold is None or (candidate.score is not None and candidate.score >= threshold)
        ]
        files = {}
        for candidate in listed:
            name = f"step-{candidate.step}-update-{candidate.snapshot.updates}.{format}"
            files[candidate] = folder.ranked / name
            if self._files.get(candidate) != files[candidate]:
                save(candidate, files[candidate])

        best, best_path = self.candidates[0], folder.best(format)
        if self._best_file != (best, best_path):
            if best in files:
                with replacing(best_path) as temporary:
                    shutil.copyfile(files[best], temporary)
            else:
                save(best, best_path)
            self._best_file = (best, best_path)

        index = [
            {"file": path.name, "score": c.score, "step": c.step, "monitor": c.monitor}
            for c, path in files.items()
        ]
        write_json(folder.ranked / "index.json", index)
        outdated = [*folder.ranked.glob("step-*-update-*"), *folder.ranked.glob(".????????.*")]
        for path in [*outdated, *map(folder.best, MODEL_FORMATS)]:
            if path != best_path and path not in files.values():
                path.unlink(missing_ok=True)
        self._files = files
