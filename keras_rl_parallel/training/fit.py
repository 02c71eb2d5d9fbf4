"""Sets one call of `fit` up, and takes it down again whatever happens."""

import contextlib
import dataclasses
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from keras_rl_parallel.actors.messages import Setup
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.callbacks.base import Callback, RunView
from keras_rl_parallel.envs.source import EnvSource, InspectedEnv
from keras_rl_parallel.learner import devices
from keras_rl_parallel.storage.run_folder import RunFolder
from keras_rl_parallel.training.budget import Budget
from keras_rl_parallel.training.observers import Observers
from keras_rl_parallel.training.options import FitOptions, given_or
from keras_rl_parallel.training.recorder import Recorder
from keras_rl_parallel.training.run import Run
from keras_rl_parallel.training.state import RunState, Trainee


def fit(
    trainee: Trainee, options: FitOptions, eval_env: Any, callbacks: Iterable[Callback] | None
) -> None:
    started = time.monotonic()
    state = trainee.state
    observers = Observers(callbacks, options)
    evaluated_on = _inspect_eval_env(eval_env, trainee.env)
    envs = given_or(options.envs_per_actor, 1)
    if 2 * envs > trainee.replay.storage.capacity:
        raise ValueError(f"With envs_per_actor={envs}, `buffer_size` must be at least {2 * envs}.")
    setup = Setup(
        env=trainee.env.source,
        spaces=trainee.env.spaces,
        eval_env=evaluated_on.source if evaluated_on else None,
        max_episode_steps=options.max_episode_steps,
        reproducible=options.is_sync,
        entropy=(state.seed, state.history.steps),
    )
    pool = ActorPool(setup, local=options.actors == 0, copies=envs > 1)
    earlier_folder = state.folder
    folder = _claim_folder(trainee, options.run_dir)
    _open_history(state, folder)
    first_step = state.history.steps
    envs = envs if pool.can_copy else 1
    is_single = envs == 1 and (pool.is_local or options.actors == options.envs_per_actor == 1)
    state.single_env_actors = int(not pool.is_local) if is_single else None
    try:
        with contextlib.closing(pool):
            logs = folder.logs if folder else None
            pool.staff(given_or(options.actors, 1), envs, 0, logs)
            _train(trainee, options, evaluated_on, pool, observers, folder, started)
    finally:
        if state.history.steps == first_step and folder and folder != earlier_folder:
            folder.give_up()
            state.folder = earlier_folder


def _train(
    trainee: Trainee,
    options: FitOptions,
    eval_env: InspectedEnv | None,
    pool: ActorPool,
    observers: Observers,
    folder: RunFolder | None,
    started: float,
) -> None:
    state, history = trainee.state, trainee.state.history
    learner, program = trainee.prepare()
    assert state.latest is not None
    if folder:
        folder.write_config(
            {
                "algorithm": trainee.name,
                "env": trainee.env.source.name,
                "spaces": dataclasses.asdict(trainee.env.spaces),
                "seed": state.seed,
                "settings": trainee.settings(),
                "fit": options.as_dict(),
            }
        )
    view = RunView(
        title=f"{trainee.name} on {trainee.env.source.name}, seed {state.seed}",
        folder=folder,
        evaluates=options.eval_every is not None,
        ranking=state.ranking,
        save=trainee.save,
        weights=state.latest,
    )
    budget = Budget(options.steps, options.episodes)
    recorder = Recorder(trainee, budget, observers, view, started)
    earlier_seconds = history.seconds
    logs = {
        "step": history.steps,
        "updates": history.updates,
        "steps": options.steps,
        "episodes": options.episodes,
        "run_dir": history.run_dir,
        "devices": devices.describe(learner.strategy),
    }
    try:
        with contextlib.closing(pool):  # Before `on_train_end`, which may want the env.
            state.has_live_envs = True
            observers.begin(trainee.agent, view, logs)
            trainee.prepare()  # Again, for weights that `on_train_begin` has set.
            run = Run(trainee, options, eval_env, budget, pool, learner, program, recorder)
            with contextlib.closing(run):
                run.train()
        recorder.progress(last=True)
        history.stop_reason = budget.exhausted or view.stop_reason
    except BaseException as error:
        history.stop_reason = "interrupted" if isinstance(error, KeyboardInterrupt) else "error"
        raise
    finally:
        state.has_live_envs = False
        history.seconds = earlier_seconds + time.monotonic() - started
        view.weights = state.latest
        observers.end(
            {
                "step": history.steps,
                "updates": history.updates,
                "seconds": history.seconds,
                "stop_reason": history.stop_reason,
            }
        )


def _inspect_eval_env(eval_env: Any, env: InspectedEnv) -> InspectedEnv | None:
    if eval_env is None or eval_env is env.source.target:
        return None
    inspected = EnvSource.of(eval_env, "eval_env").inspect()
    if not inspected.spaces.fits(env.spaces):
        raise ValueError(
            f"Expected `eval_env` to have the env's {env.spaces}. Received: {inspected.spaces}."
        )
    return inspected


def _claim_folder(trainee: Trainee, run_dir: str | None) -> RunFolder | None:
    state = trainee.state
    if run_dir is None:
        return None
    own = state.folder if state.folder and state.folder.logs.is_dir() else None
    if run_dir == "auto":
        state.folder = own or RunFolder.claim_new(f"{trainee.env.source.name}-{trainee.name}")
    elif own is None or Path(run_dir).expanduser().resolve() != own.path.resolve():
        state.folder = RunFolder.claim(Path(run_dir))
    return state.folder


def _open_history(state: RunState, folder: RunFolder | None) -> None:
    """Go on in a copy, so that the History which an earlier call returned stays as it was."""
    state.history = dataclasses.replace(
        state.history,
        history={name: list(column) for name, column in state.history.history.items()},
        evaluations=list(state.history.evaluations),
        stop_reason=None,
        run_dir=folder.path if folder else None,
    )
