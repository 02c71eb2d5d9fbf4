"""The folder that a sweep writes to."""

import dataclasses
import json
import os
import shutil
from pathlib import Path

from keras_rl_parallel.common.errors import RunError, newer_format
from keras_rl_parallel.common.version import VERSION
from keras_rl_parallel.io.files import when_free, write_json
from keras_rl_parallel.io.run_folder import SWEEP_FILE, RunFolder, new_paths
from keras_rl_parallel.io.run_lock import read_status
from keras_rl_parallel.sweeps.records import Candidate, SweepRecord

FORMAT_VERSION = 2
_RESULTS = ("trials", "hparams", "leaderboard.csv", "report.html", "study.db")


@dataclasses.dataclass(frozen=True)
class SweepFolder:
    """A sweep's folder. Through `root`, it is locked, watched and stopped as a run's is."""

    root: RunFolder

    @classmethod
    def at(cls, path: str | Path) -> "SweepFolder":
        return cls(RunFolder.at(path))

    @classmethod
    def claim(cls, run_dir: str) -> "SweepFolder":
        for folder in map(cls.at, new_paths("sweep") if run_dir == "auto" else [Path(run_dir)]):
            is_free = not any((folder.path / name).exists() for name in _RESULTS)
            if is_free and folder.root.try_claim(SWEEP_FILE):
                return folder
        raise RunError(
            f"{run_dir} already holds a sweep, a run or files that a sweep would overwrite. To go "
            "on with a sweep, pass `resume=True` (`--resume`); otherwise choose another `run_dir`."
        )

    @property
    def path(self) -> Path:
        return self.root.path

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def holds_sweep(self) -> bool:
        return self._file.is_file()

    @property
    def _file(self) -> Path:
        return self.path / SWEEP_FILE

    def trial(self, candidate: Candidate, seed: int) -> RunFolder:
        return RunFolder(self.path / "trials" / candidate.name / f"seed-{seed}")

    def read(self) -> SweepRecord | None:
        """None if the sweep has not got as far as its first round."""
        try:
            if not (text := self._file.read_text(encoding="utf-8-sig")):
                return None
            stored = json.loads(text)
            if (format_version := stored.pop("format_version")) > FORMAT_VERSION:
                raise newer_format(self.path)
            del stored["version"]
            return SweepRecord.from_dict({"began_in_format_1": format_version == 1} | stored)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise RunError(
                f"{self._file} is damaged or is not a sweep's ({error!r}). Choose another "
                "`run_dir`. Each folder under trials/ is a run that `krp.load` opens."
            ) from None

    def write(self, record: SweepRecord) -> None:
        header = {"format_version": FORMAT_VERSION, "version": VERSION}
        write_json(self._file, header | record.as_dict())

    def give_up_if_unused(self) -> bool:
        """Free the folder of a sweep that was refused before its first round."""
        is_unused = not self._file.stat().st_size
        if is_unused and (read_status(self.root) or {}).get("state") != "running":
            self._file.unlink()
        return not self.holds_sweep

    def inherit(self, child: Candidate, parent: Candidate) -> None:
        """Give the child its parent's runs, all at once, unless it has them already."""
        source, target = (self.path / "trials" / each.name for each in (parent, child))
        if target.exists():
            return
        partial = target.with_name(f".{target.name}")
        try:
            shutil.rmtree(partial, ignore_errors=True)
            ignored = shutil.ignore_patterns("owner-*", "*.log", ".*")
            shutil.copytree(source, partial, ignore=ignored, copy_function=_link_or_copy)
            when_free(target, lambda: partial.rename(target))
        except OSError as error:
            raise RunError(f"Could not copy {source} to {target}: {error}") from None


def _link_or_copy(source: str, target: str) -> None:
    """Array files are never changed in place, so two runs can share them."""
    try:
        (os.link if source.endswith(".npz") else shutil.copyfile)(source, target)
    except OSError:
        shutil.copyfile(source, target)
