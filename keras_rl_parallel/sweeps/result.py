"""What `sweep` returns."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from keras_rl_parallel.callbacks import Callback
from keras_rl_parallel.callbacks.curve import shown_figure
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.common.settings import whole
from keras_rl_parallel.sweeps import selection
from keras_rl_parallel.sweeps.audience import Audience
from keras_rl_parallel.sweeps.conductor import Conductor
from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.ranking import verdict, winners
from keras_rl_parallel.sweeps.records import SweepRecord
from keras_rl_parallel.sweeps.views import plots, report
from keras_rl_parallel.sweeps.views.leaderboard import best_model, leaderboard, summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SweepResult:
    """A sweep's ranking, and its winners. Only `sweep` makes one."""

    def __init__(
        self,
        definition: Definition,
        folder: SweepFolder,
        callbacks: list[Callback],
        conductor: Conductor,
    ) -> None:
        self._definition = definition
        self._folder = folder
        self._callbacks = callbacks
        self._conductor = conductor

    @property
    def leaderboard(self) -> list[dict[str, Any]]:
        """A dict for each candidate, best first within each env.

        Keys:
            agent, env, settings: The names, and the values taken from the space or from `refine`.
            score, ci95, rank: None without a score. The rank is within the env.
            seed_scores, mean_return, random_score: The score by seed, the return even if `score=`
                is given, and a random policy's score.
            scored_on: "fresh" or "shared" evaluation seeds, or "training" episodes.
            steps, restarts: Steps for each seed, and actors replaced in all.
            status, reason: "finished", "dropped", "undecided" (out of time), "skipped", "failed"
                or, in an unfinished sweep, "training"; and why.
            number, parent, model: Its number, the number that pbt copied it from, and its best
                model's file.
        """
        values = self._definition.space.values
        rows = leaderboard(self._record, self._folder)
        return [row | {"settings": row["settings"] | values(row["settings"])} for row in rows]

    @property
    def verdicts(self) -> dict[str, str]:
        """For each env, who leads, and whether the top two can be told apart."""
        return {env: verdict(self._record, env) for env in self._record.terms["envs"]}

    @property
    def run_dir(self) -> Path:
        """The sweep's folder."""
        return self._folder.path

    @property
    def seconds(self) -> float:
        """Time spent, over all calls."""
        return self._record.seconds

    @property
    def stop_reason(self) -> str | None:
        """It is "finished", "stopped" (`krp stop`), "stop_training" or a `StopOn`'s reason."""
        return self._conductor.stop_reason

    def best(self, env: Any = None) -> Any:
        """An agent with the best model of the winner's best seed.

        Args:
            env: An env's name. With several envs it is needed, unless the sweep has a `score`.
        """
        record = self._record
        envs = record.terms["envs"] if env is None else [self._env_name(env)]
        leaders = winners(record, envs, 1)
        if not leaders:
            raise RunError("No candidate has a model. The `leaderboard` gives each one's `reason`.")
        if len(leaders) > 1 and not record.terms["score"]:
            raise ValueError(
                f"Returns of different envs do not compare. Name one of {envs}, as in "
                f"`best({envs[0]!r})`, or give the sweep a `score` that means the same in each."
            )
        leader, definition = leaders[0], self._definition
        model = best_model(leader, self._folder)
        assert model is not None
        settings = definition.settings_of(leader)
        return definition.entrants[leader.agent].load(model, definition.envs[leader.env], settings)

    def refine(self, steps: int, top: int = 1, **settings: Any) -> Self:
        """Train each env's winners on. A seed keeps its earlier model unless the new one is better.

        Returns this result, updated.

        Args:
            steps: Further steps for each seed.
            top: How many candidates of each env.
            **settings: Changed settings, for the agents that have them.
        """
        definition, started = self._definition, time.monotonic()
        steps, top = whole(1).check("steps", steps), whole(1).check("top", top)
        envs = list(definition.envs)
        if not (chosen := winners(self._record, envs, top)):
            raise RunError("No candidate has a model. The `leaderboard` gives each one's `reason`.")
        definition.check_changes(chosen, settings)
        stored = {name: definition.space.store(name, value) for name, value in settings.items()}

        def choose(record: SweepRecord) -> None:
            for candidate in winners(record, envs, top):
                names = definition.setting_names[candidate.agent]
                changes = {name: value for name, value in stored.items() if name in names}
                selection.begin_refinement(candidate, changes)

        audience = Audience(definition, self._folder, self._callbacks)
        conductor = Conductor(definition, self._folder, audience, started)
        conductor.refine(choose, {"steps": steps, "top": top, "settings": stored})
        self._conductor = conductor
        return self

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw each env's ranking and learning curves, and write them to `path` if one is given."""
        figure = plots.draw(self._record, self._folder, shown_figure())
        if path is not None:
            plots.save(figure, Path(path).expanduser())
        return figure

    def __repr__(self) -> str:
        return "\n".join(summary(self._record))

    def _repr_html_(self) -> str:
        return report.fragment(self._record)

    @property
    def _record(self) -> SweepRecord:
        return self._conductor.record

    def _env_name(self, env: Any) -> str:
        for name in self._record.terms["envs"]:
            given = self._definition.envs.get(name)
            if env == name if isinstance(env, str) else given and given.source.target is env:
                return str(name)
        raise ValueError(
            f"Expected `env` to be one of {self._record.terms['envs']}. Received: {env!r:.200}"
        )
