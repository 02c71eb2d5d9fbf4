"""The report of a sweep, as one HTML page."""

from collections.abc import Iterable

from keras_rl_parallel.common.pages import (
    document,
    new_figure,
    number_cell,
    picture,
    table,
    table_row,
    with_code,
    with_signs,
)
from keras_rl_parallel.common.text import Html, counted, duration, gist, show_score, tag
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.ranking import (
    Standing,
    beats_random,
    show_random,
    standings,
    title,
    verdict,
)
from keras_rl_parallel.sweeps.records import Candidate, SweepRecord
from keras_rl_parallel.sweeps.space import describe_settings, shown
from keras_rl_parallel.sweeps.views import plots
from keras_rl_parallel.sweeps.views.leaderboard import (
    basis_of,
    next_steps,
    notes,
    overall,
    reason_of,
    title_of,
)

_BASES = {"fresh": "fresh seeds", "shared": "ranking seeds", "training": "training episodes"}
_METHOD = (
    "A score is the mean over training seeds of what each seed's best model got. All candidates of "
    "an env are ranked on the same evaluation seeds. Picking the best flatters it, so those that "
    "train to the end are scored again on fresh seeds. The 95% interval is a bootstrap over seeds "
    "and episodes, widened for how few the seeds are. Dropped candidates (hollow marks) trained "
    "for less, so they are listed after those that went further."
)


def page(record: SweepRecord, folder: SweepFolder) -> str:
    state = "Finished" if record.is_finished and not record.open_round else "Unfinished"
    rounds = counted(sum(not round.is_open for round in record.rounds), "round")
    parts = [
        tag(
            "p",
            f"{state}, after {rounds} and {duration(record.seconds)}.",
            kind="quiet",
        ),
        *(tag("p", line) for line in overall(record)),
        *_listed("Notes", notes(record)),
        tag("h2", "Agents by env"),
        _grid(record),
    ]
    for env in record.terms["envs"]:
        parts += _section(record, env)
        if any(candidate.scores for candidate in record.of_env(env)):
            figure = plots.draw(record, folder, new_figure(), [env])
            parts.insert(-1, picture(figure, "Ranking and learning curves"))
    parts += _listed("Lineage", [line for c in record.candidates for line in _lineage(record, c)])
    parts += [tag("h2", "Settings"), _settings(record), tag("p", _METHOD, kind="quiet")]
    return document(title_of(record), parts + _listed("What to do next", next_steps(record)))


def fragment(record: SweepRecord) -> str:
    """The rankings alone, for a notebook."""
    return tag("div", *(part for env in record.terms["envs"] for part in _section(record, env)))


def live_table(headings: Iterable[str], rows: Iterable[list[str]], caption: str) -> str:
    return tag("div", table(headings, (table_row(*cells) for cells in rows)), tag("p", caption))


def _listed(heading: str, lines: list[str]) -> list[Html]:
    return (
        [tag("h2", heading), tag("ul", *(tag("li", *with_code(x)) for x in lines))] if lines else []
    )


def _grid(record: SweepRecord) -> Html:
    envs = record.terms["envs"]
    ranked = {env: standings(record, env) for env in envs}

    def cell(agent: str, env: str) -> Html:
        best = next(each for each in ranked[env] if each.candidate.agent == agent)
        if best.score is None:
            return tag("td", best.candidate.status, kind="quiet")
        score = with_signs(show_score(best.score, best.ci95))
        about = f"#{best.candidate.number}, {best.candidate.status}, {best.candidate.steps:,} steps"
        kind = "lead" if best is ranked[env][0] and beats_random(record, best) else ""
        return tag("td", score, Html("<br>"), tag("small", about), kind=kind)

    rows = [
        table_row(agent, *(cell(agent, env) for env in envs)) for agent in record.terms["agents"]
    ]
    profiles = [record.profiles.get(env) for env in envs]
    random = [with_signs(show_random(profile)) if profile else "" for profile in profiles]
    pace = [f"{1000 * profile.step_seconds:,.3g} ms" if profile else "" for profile in profiles]
    rows += [
        table_row("random policy", *random, kind="quiet"),
        table_row("one step", *pace, kind="quiet"),
    ]
    name = record.terms["score"]
    about = f"Each agent's best score, by {name}." if name else "Each agent's best return."
    advice = "" if name or len(envs) == 1 else " Compare down a column, not along a row."
    advice += " Green marks a leader that clearly beats a random policy."
    return tag("div", tag("p", about + advice, kind="quiet"), table(["", *envs], rows))


def _section(record: SweepRecord, env: str) -> list[Html]:
    ranked = standings(record, env)
    names = list(dict.fromkeys(name for c in record.of_env(env) for name in c.latest_settings))

    def row(place: int, each: Standing) -> Html:
        candidate, settings = each.candidate, each.candidate.latest_settings
        return table_row(
            "" if each.score is None else place,
            title(candidate),
            *(number_cell(shown(settings[name]) if name in settings else "") for name in names),
            number_cell(show_score(each.score, each.ci95)),
            ", ".join(show_score(score.mean) for score in candidate.scores),
            _BASES.get(basis_of(candidate) or "", ""),
            number_cell(f"{candidate.steps:,}" if candidate.trials else ""),
            _status(candidate),
            kind="lead" if place == 1 and beats_random(record, each) else "",
        )

    headings = ["Rank", "Agent", *names, "Score", "By seed", "Scored on", "Steps", "Status"]
    words = with_signs(verdict(record, env))
    rows = (row(place, each) for place, each in enumerate(ranked, 1))
    return [tag("h2", env), tag("p", words), table(headings, rows)]


def _status(candidate: Candidate) -> Html:
    reason, restarts = reason_of(candidate) or "", sum(t.restarts for t in candidate.trials)
    status = candidate.status + (f", {counted(restarts, 'restart')}" if restarts else "")
    if "\n" in reason.strip():
        return tag("details", tag("summary", f"{status}: {gist(reason)}"), tag("pre", reason))
    return tag("span", f"{status}: {reason}" if reason else status)


def _lineage(record: SweepRecord, candidate: Candidate) -> list[str]:
    lines = []
    if candidate.parent is not None:
        parent = record.candidates[candidate.parent]
        changes = ", ".join(
            f"{name} from {shown(parent.settings[name])} to {shown(value)}"
            for name, value in candidate.settings.items()
            if value != parent.settings[name]
        )
        lines.append(
            f"{title(candidate)} took the weights of #{parent.number} at step "
            f"{candidate.born_at:,}, and changed {changes}."
        )
    for refinement in candidate.refinements:
        changes = describe_settings(refinement["settings"])
        lines.append(
            f"{title(candidate)} was refined from step {refinement['from_steps']:,}"
            + (f", with {changes}." if changes else ".")
        )
    return lines


def _settings(record: SweepRecord) -> Html:
    terms = record.terms
    rows = [
        table_row(
            f"agent {name}",
            ", ".join(filter(None, [it["class"], describe_settings(it["settings"])])),
        )
        for name, it in terms["agents"].items()
    ]
    for name, values in terms["space"].items():
        rows.append(
            table_row(name, ", ".join(map(shown, values)) if isinstance(values, list) else values)
        )
    for name in ("method", "seeds", "steps", "seconds", "trials", "score"):
        rows += [table_row(name, shown(terms[name]))] if terms[name] else []
    return table([], rows)
