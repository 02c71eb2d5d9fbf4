"""The leaderboard as dicts and as CSV, and what is said of it in words."""

import csv
import io
from pathlib import Path
from typing import Any

from keras_rl_parallel.common.text import counted, gist
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.ranking import (
    are_uneven,
    beats_random,
    is_ahead,
    score_of,
    standings,
    title,
    verdict,
    winners,
)
from keras_rl_parallel.sweeps.records import Candidate, SweepRecord
from keras_rl_parallel.sweeps.space import as_param

_CSV_COLUMNS = (
    *("env", "rank", "number", "agent", "status", "score", "ci95", "random_score"),
    *("mean_return", "scored_on", "steps", "restarts", "parent"),
)


def leaderboard(record: SweepRecord, folder: SweepFolder) -> list[dict[str, Any]]:
    rows = []
    for env in record.terms["envs"]:
        profile = record.profiles.get(env)
        for place, standing in enumerate(standings(record, env), 1):
            candidate = standing.candidate
            rows.append(
                {
                    "agent": candidate.agent,
                    "env": env,
                    "settings": dict(candidate.latest_settings),
                    "score": standing.score,
                    "ci95": standing.ci95,
                    "steps": candidate.steps,
                    "status": candidate.status,
                    "reason": reason_of(candidate),
                    "rank": None if standing.score is None else place,
                    "number": candidate.number,
                    "parent": candidate.parent,
                    "random_score": profile and profile.random_score,
                    "mean_return": score_of(candidate, "mean_return"),
                    "scored_on": basis_of(candidate),
                    "seed_scores": {t.seed: t.score.mean for t in candidate.trials if t.score},
                    "restarts": sum(trial.restarts for trial in candidate.trials),
                    "model": best_model(candidate, folder),
                }
            )
    return rows


def best_model(candidate: Candidate, folder: SweepFolder) -> Path | None:
    scored = [
        (trial.score, trial.seed) for trial in candidate.trials if trial.score and trial.score.model
    ]
    if not scored:
        return None
    score, seed = max(scored, key=lambda pair: pair[0].mean)
    return folder.trial(candidate, seed).path / score.model


def basis_of(candidate: Candidate) -> str | None:
    bases = {score.basis for score in candidate.scores} - {"random"}
    return "shared" if "shared" in bases else next(iter(bases), None)


def reason_of(candidate: Candidate) -> str | None:
    failed = [trial.error for trial in candidate.trials if trial.error]
    if not failed or candidate.status in ("failed", "skipped"):
        return candidate.reason
    trouble = f"{len(failed)} of {counted(len(candidate.trials), 'seed')} failed: {failed[0]}"
    return f"{candidate.reason}; {trouble}" if candidate.reason else trouble


def as_csv(record: SweepRecord, folder: SweepFolder) -> str:
    rows = leaderboard(record, folder)
    names = list(dict.fromkeys(name for row in rows for name in row["settings"]))
    writer = csv.writer(text := io.StringIO(), lineterminator="\r\n")
    writer.writerow(map(_as_text, [*_CSV_COLUMNS, *names, "model", "reason"]))
    for row in rows:
        cells = [row[column] for column in _CSV_COLUMNS]
        cells += [as_param(row["settings"].get(name)) for name in names]
        cells += [row["model"] and row["model"].relative_to(folder.path).as_posix()]
        writer.writerow(map(_as_text, [*cells, row["reason"] and gist(row["reason"])]))
    return text.getvalue()


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    is_risky = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
    return f"'{cell}" if is_risky else cell


def title_of(record: SweepRecord) -> str:
    terms = record.terms
    first = sum(bool(c.trials) and c.parent is None for c in record.candidates)
    return (
        f"Sweep of {counted(first, 'candidate')} on {counted(len(terms['envs']), 'env')}, "
        f"{counted(len(terms['seeds']), 'seed')} each ({terms['method']})"
    )


def summary(record: SweepRecord) -> list[str]:
    return [f"{env}: {verdict(record, env)}" for env in record.terms["envs"]] + overall(record)


def overall(record: SweepRecord) -> list[str]:
    """Only the user's own score compares envs."""
    leaders = winners(record, record.terms["envs"], 1)
    if len(leaders) < 2 or not record.terms["score"]:
        return []
    return [f"Over all envs, {title(leaders[0])} on {leaders[0].env} has the highest score."]


def next_steps(record: SweepRecord) -> list[str]:
    """For each env, what the ranking suggests."""
    if not record.is_finished or record.open_round:
        return ["Call the sweep again with `resume=True` (`--resume`), to finish it."]
    envs = record.terms["envs"]
    return [f"On {env}: " * (len(envs) > 1) + _next_step(record, env) for env in envs]


def _next_step(record: SweepRecord, env: str) -> str:
    ranked = [each for each in standings(record, env) if each.score is not None]
    if record.of_env(env, "undecided"):
        return "Call the sweep again with more `seconds` and `resume=True` (`--resume`)."
    if not ranked:
        return "No candidate has a score. Mend what the Status column reports, and sweep again."
    leader, steps = ranked[0], ranked[0].candidate.steps
    random = record.profiles[env].random_score or 0
    if not beats_random(record, leader) and all(s.mean > random for s in leader.candidate.scores):
        return (
            f"Every seed of {title(leader.candidate)} is above chance, but they are too few to be "
            "sure. Sweep again with more `seeds`."
        )
    if not beats_random(record, leader):
        return (
            "Nothing is clearly better than chance yet. Check the env with `krp doctor`, and then "
            "sweep with more `steps`, or start from `demonstrations`."
        )
    if ranked[1:] and not is_ahead(leader, ranked[1]):
        return (
            f"The top two are level, so either will do. To tell them apart, train both on with "
            f"`result.refine({steps}, top=2)` (`--resume --refine {steps} --top 2`)."
        )
    return (
        f"Take {title(leader.candidate)} with `result.best()`, or train it on with "
        f"`result.refine({steps})` (`--resume --refine {steps}`)."
    ).replace("best()", f"best({env!r})" if len(record.terms["envs"]) > 1 else "best()")


def notes(record: SweepRecord) -> list[str]:
    """What a reader should know before trusting the ranking."""
    found, wanted = list(record.notes), record.terms["steps"]
    bases = {score.basis for candidate in record.candidates for score in candidate.scores}
    if "training" in bases and bases & {"shared", "fresh"}:
        found.append(
            "Drop-in agents are scored on their training episodes, in which they explore, and the "
            "others on greedy ones. That favours the others."
        )
    for env in record.terms["envs"]:
        steps = [candidate.steps for candidate in record.of_env(env, "finished")]
        if steps and wanted and max(steps) < wanted and record.terms["seconds"]:
            found.append(f"On {env}, the time allowed {max(steps):,} of the {wanted:,} `steps`.")
        if steps and are_uneven(steps):
            found.append(f"On {env}, finalists trained for {min(steps):,} to {max(steps):,} steps.")
    warned: dict[str, list[int]] = {}
    for candidate in record.candidates:
        for text in dict.fromkeys(text for trial in candidate.trials for text in trial.warnings):
            warned.setdefault(text, []).append(candidate.number)
    for text, numbers in warned.items():
        others = f" and {len(numbers) - 1} more" if numbers[1:] else ""
        found.append(f"#{numbers[0]}{others}: {text}")
    return found
