"""`krp.sweep`, and the result that it returns."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from keras_rl_parallel.callbacks import Callback
from keras_rl_parallel.callbacks.plots import shown_figure
from keras_rl_parallel.common.backend import check_backend
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.common.pages import save_figure
from keras_rl_parallel.common.settings import whole
from keras_rl_parallel.learner.devices import Devices, by_default
from keras_rl_parallel.runtime import process_tree
from keras_rl_parallel.runtime.cluster.address import require_ray
from keras_rl_parallel.sweeps import selection, worker_pool
from keras_rl_parallel.sweeps.controller import Controller
from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.options import SweepOptions
from keras_rl_parallel.sweeps.ranking import verdict, winners
from keras_rl_parallel.sweeps.records import SweepRecord
from keras_rl_parallel.sweeps.reporters import Reporters, sweep_callbacks
from keras_rl_parallel.sweeps.views import plots, report
from keras_rl_parallel.sweeps.views.leaderboard import best_model, leaderboard, summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def sweep(
    agents: Mapping[str, Any],
    envs: Sequence[Any] | Mapping[str, Any],
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    space: Mapping[str, Any] | None = None,
    seeds: int | Sequence[int] = 3,
    steps: int | None = None,
    seconds: float | None = None,
    trials: int | None = None,
    method: Literal["halving", "full", "pbt"] = "halving",
    parallel: int | Literal["auto"] = "auto",
    devices: Devices = "auto",
    score: Callable[[dict[str, Any]], float] | str | None = None,
    fit_options: Mapping[str, Any] | None = None,
    callbacks: Iterable[Callback] | None = (),
    run_dir: str | os.PathLike[str] = "auto",
    resume: bool = False,
    cluster: str | None = None,
    cluster_files: Sequence[str | os.PathLike[str]] = (),
    verbose: int = 1,
) -> SweepResult:
    """Train every agent on every env with every setting, in parallel, and rank them.

    Returns a `SweepResult`.

    Args:
        agents: By name, agent classes, subclasses of the PyLessons `DQNAgent`, or a
            `functools.partial` of either.
        envs: A list of envs in any form that an agent takes, or a dict of them by name.
        env_kwargs: Arguments with which each of the envs is made.
        space: From a setting to a list or an Optuna distribution. A setting applies to the
            agents that have it.
        seeds: How many training seeds each candidate gets, or a list of them.
        steps: What a candidate that is never dropped trains for, per seed.
        seconds: The whole sweep's time. With `steps` too, the first to run out ends it.
        trials: Settings to draw from the space. By default the whole grid, or 16 if it has ranges.
        method: "halving" trains all a little and the better half on, round after round. "full"
            trains all to the end. With "pbt", varied copies of the strong replace the weak.
        parallel: Trials that run at once. Auto follows the cores, the memory and the GPUs.
        devices: "all" or a list of GPUs' numbers gives each trial one of those GPUs, and "cpu"
            none. Auto uses the GPUs if the networks are large enough for that to be faster.
        score: What to rank by in place of the return: a key of an episode's last `info`, or a
            function of a dict with `episode_return`, `episode_length` and `info`. Higher is better.
        fit_options: Arguments for each trial's `fit`.
        callbacks: They see the sweep as a whole.
        run_dir: The sweep's folder. "auto" is a new one under runs/.
        resume: Go on with the sweep in `run_dir`, or start it.
        cluster: The address of a running Ray cluster, or "auto", whose nodes run the trials.
        cluster_files: Data files, folders or patterns to send to its nodes. Only code goes unasked.
        verbose: 0 is silent, 1 shows a live table, 2 prints plain lines.
    """
    given, started = locals(), time.monotonic()
    options = SweepOptions(**{name: given[name] for name in SweepOptions.names()})
    check_backend()
    checked = sweep_callbacks(callbacks)
    if options.cluster:
        require_ray()
    if worker_pool.MARKER in os.environ or process_tree.MARKER in os.environ:
        raise RuntimeError(
            "A worker tried to start a sweep while importing your code. Put the call of `sweep` "
            'under `if __name__ == "__main__":` in that file.'
        )
    definition = Definition(agents, envs, space, score, fit_options, options, env_kwargs)
    folder = SweepFolder.at(options.run_dir)
    was_there = options.run_dir != "auto" and folder.path.exists()
    if not (options.resume and folder.holds_sweep):
        folder = SweepFolder.claim(options.run_dir)
    elif stored := folder.read():
        definition.check_resumes(stored, folder.path)
    controller = Controller(definition, folder, Reporters(definition, folder, checked), started)
    try:
        controller.sweep()
    except Exception:
        if folder.give_up_if_unused() and not was_there:
            shutil.rmtree(folder.path, ignore_errors=True)
        raise
    return SweepResult(definition, folder, checked, controller)


class SweepResult:
    """A sweep's ranking, and its winners. Only `sweep` makes one."""

    def __init__(
        self,
        definition: Definition,
        folder: SweepFolder,
        callbacks: list[Callback],
        controller: Controller,
    ) -> None:
        self._definition = definition
        self._folder = folder
        self._callbacks = callbacks
        self._controller = controller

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
        return self._controller.session.stop_reason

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
        named = definition.options.devices
        with by_default(
            "auto" if named == "all" else named[:1] if isinstance(named, tuple) else named
        ):
            return definition.agent_specs[leader.agent].load(
                model, definition.envs[leader.env], settings
            )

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

        reporters = Reporters(definition, self._folder, self._callbacks)
        controller = Controller(definition, self._folder, reporters, started)
        controller.refine(choose, {"steps": steps, "top": top, "settings": stored})
        self._controller = controller
        return self

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw each env's ranking and learning curves, and write them to `path` if one is given."""
        figure = plots.draw(self._record, self._folder, shown_figure())
        if path is not None:
            save_figure(figure, Path(path).expanduser())
        return figure

    def __repr__(self) -> str:
        return "\n".join(summary(self._record))

    def _repr_html_(self) -> str:
        return report.fragment(self._record)

    @property
    def _record(self) -> SweepRecord:
        return self._controller.record

    def _env_name(self, env: Any) -> str:
        for name in self._record.terms["envs"]:
            given = self._definition.envs.get(name)
            if env == name if isinstance(env, str) else given and given.source.target is env:
                return str(name)
        raise ValueError(
            f"Expected `env` to be one of {self._record.terms['envs']}. Received: {env!r:.200}"
        )
