"""`krp.sweep`."""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from keras_rl_parallel.callbacks import Callback
from keras_rl_parallel.cluster.address import require_ray
from keras_rl_parallel.learner.runtime import check_backend
from keras_rl_parallel.processes import family
from keras_rl_parallel.sweeps import crew
from keras_rl_parallel.sweeps.audience import Audience, sweep_callbacks
from keras_rl_parallel.sweeps.conductor import Conductor
from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.options import SweepOptions
from keras_rl_parallel.sweeps.result import SweepResult


def sweep(
    agents: Mapping[str, Any],
    envs: Sequence[Any] | Mapping[str, Any],
    *,
    space: Mapping[str, Any] | None = None,
    seeds: int | Sequence[int] = 3,
    steps: int | None = None,
    seconds: float | None = None,
    trials: int | None = None,
    method: Literal["halving", "full", "pbt"] = "halving",
    parallel: int | Literal["auto"] = "auto",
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
        space: From a setting to a list or an Optuna distribution. A setting applies to the
            agents that have it.
        seeds: How many training seeds each candidate gets, or a list of them.
        steps: What a candidate that is never dropped trains for, per seed.
        seconds: The whole sweep's time. With `steps` too, the first to run out ends it.
        trials: Settings to draw from the space. By default the whole grid, or 16 if it has ranges.
        method: "halving" trains all a little and the better half on, round after round. "full"
            trains all to the end. With "pbt", varied copies of the strong replace the weak.
        parallel: Trials that run at once. Auto follows the cores, the memory and the GPUs.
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
    watchers = sweep_callbacks(callbacks)
    if options.cluster:
        require_ray()
    if crew.MARKER in os.environ or family.MARKER in os.environ:
        raise RuntimeError(
            "A worker tried to start a sweep while importing your code. Put the call of `sweep` "
            'under `if __name__ == "__main__":` in that file.'
        )
    definition = Definition(agents, envs, space, score, fit_options, options)
    folder = SweepFolder.at(options.run_dir)
    was_there = options.run_dir != "auto" and folder.path.exists()
    if not (options.resume and folder.holds_sweep):
        folder = SweepFolder.claim(options.run_dir)
    elif stored := folder.read():
        definition.check_resumes(stored, folder.path)
    conductor = Conductor(definition, folder, Audience(definition, folder, watchers), started)
    try:
        conductor.sweep()
    except Exception:
        if folder.give_up_if_unused() and not was_there:
            shutil.rmtree(folder.path, ignore_errors=True)
        raise
    return SweepResult(definition, folder, watchers, conductor)
