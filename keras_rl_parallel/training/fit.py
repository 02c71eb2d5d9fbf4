"""Sets one call of `fit` up, and takes it down again whatever happens."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Iterable
from typing import Any

from keras_rl_parallel.actors.messages import EnvChanges, Setup
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.callbacks.base import Callback, RunView
from keras_rl_parallel.cluster.address import require_ray
from keras_rl_parallel.cluster.luggage import files_listed_as
from keras_rl_parallel.cluster.site import Cluster
from keras_rl_parallel.common.errors import DivergenceError, RunError
from keras_rl_parallel.common.machine import CLOSE_SECONDS, total_memory
from keras_rl_parallel.common.screen import ProgressLine
from keras_rl_parallel.envs.source import EnvSource, InspectedEnv
from keras_rl_parallel.learner import devices
from keras_rl_parallel.storage.checkpoints import CheckpointFiles
from keras_rl_parallel.training import checkpoint
from keras_rl_parallel.training.budget import Budget
from keras_rl_parallel.training.env_watch import EnvWatch
from keras_rl_parallel.training.evaluations import FIRST_SEED
from keras_rl_parallel.training.head_start import give_head_start
from keras_rl_parallel.training.interrupts import Interrupts, Terminated
from keras_rl_parallel.training.observers import Observers
from keras_rl_parallel.training.options import FitOptions, given_or
from keras_rl_parallel.training.placement import cores_of, first_actors
from keras_rl_parallel.training.recorder import Recorder
from keras_rl_parallel.training.run import Controls, Run, StopRequested
from keras_rl_parallel.training.scoring import Scoring, is_finished_on
from keras_rl_parallel.training.script import share_out
from keras_rl_parallel.training.state import Trainee
from keras_rl_parallel.training.tenancy import tenancy

_LEAST_ACTOR_BYTES = 30_000_000
_STOP_REASONS = {
    KeyboardInterrupt: "interrupted",
    Terminated: "terminated",
    StopRequested: "stopped",
}


class Fit:
    """Making one checks the arguments, and starts nothing."""

    def __init__(
        self,
        trainee: Trainee,
        options: FitOptions,
        eval_env: Any,
        callbacks: Iterable[Callback] | None,
    ) -> None:
        self._started = time.monotonic()
        self._trainee = trainee
        self._state = trainee.state
        self._options = options
        self._interrupts = Interrupts()
        self._observers = Observers(callbacks, options, self._interrupts)
        self._eval_env = _inspect_eval_env(eval_env, trainee.env)
        self._budget = Budget(options.steps, options.episodes)
        self._stop_reason: str | None = None
        self._envs = given_or(options.envs_per_actor, 1)
        if options.cluster:
            require_ray()
            for name in options.cluster_files:
                files_listed_as(name)
        if isinstance(options.actors, int) and not options.cluster:
            _check_room_for(options.actors)
        if 2 * self._envs > trainee.replay.storage.capacity:
            raise ValueError(
                f"With envs_per_actor={self._envs}, `buffer_size` must be at least "
                f"{2 * self._envs}."
            )
        setup = Setup(
            env=trainee.env.source,
            spaces=trainee.env.spaces,
            eval_env=self._eval_env.source if self._eval_env else None,
            max_episode_steps=options.max_episode_steps,
            reproducible=options.is_sync,
            is_remote=bool(options.cluster),
            copies_are_asked_for=self._envs > 1,
            may_act_at_random=trainee.may_act_at_random(),
            filmed_seed=FIRST_SEED if self._observers.wants_clips else None,
        )
        self._pool = ActorPool(
            setup,
            local=options.actors == 0,
            copies=self._envs > 1,
            step_timeout=options.step_timeout,
            may_shed_envs=options.envs_per_actor == "auto",
        )

    def run(self) -> None:
        options = self._options
        with (
            self._interrupts.installed(),
            tenancy(
                self._trainee, options, self._pool.marker, self._interrupts, self._status
            ) as held,
            contextlib.closing(self._pool),
        ):
            self._folder = held.folder if held else None
            self._stop_requested = lambda: bool(held and held.ownership.stop_requested)
            if options.resume and self._resume_budget():
                is_same = is_finished_on(self._state, self._trainee.env, self._eval_env)
                if is_same or options.eval_every is None:
                    self._end_finished_run()
                    return
                self._trainee.agent.stop_training = True  # Its models are only scored again.
                self._stop_reason = self._state.history.stop_reason
            self._open_history()
            try:
                self._start_actors()
                with self._interrupts:
                    self._learner, self._program = self._trainee.prepare()
            except BaseException as raised:
                self._state.history.stop_reason = _STOP_REASONS.get(type(raised), "error")
                raise
            self._write_config()
            self._train_and_end()

    def _resume_budget(self) -> bool:
        """Make the budget the run's total, and say whether nothing is left to do."""
        history, budget, finished = self._state.history, self._budget, self._state.finished_budget
        budget.steps_spent = history.steps
        budget.episodes_spent = len(history.history["step"]) + history.broken_episodes
        # A callback may have ended the run early, and would again.
        is_same_call = finished == [budget.steps, budget.episodes]
        return finished is not None and (is_same_call or budget.exhausted is not None)

    def _end_finished_run(self) -> None:
        assert self._folder is not None and self._state.latest is not None
        try:
            self._observers.repair(self._trainee.agent, self._new_view([]))
            files = CheckpointFiles(self._folder.checkpoints)
            checkpoint.save_architecture(self._trainee, files, self._state.latest.weights)
            if not self._folder.read_config():
                self._learner, _ = self._trainee.prepare()
                self._write_config()
        except RunError as error:
            warnings.warn(f"A lost file of the run could not be made again. {error}", stacklevel=1)
        if self._options.verbose:
            steps = self._state.history.steps
            ProgressLine(bar=False).say(f"This run is finished, at {steps:,} steps.")

    def _open_history(self) -> None:
        """Go on in a copy, so that the History which an earlier call returned stays as it was."""
        earlier = self._state.history
        self._state.finished_budget = None
        self._state.history = dataclasses.replace(
            earlier,
            history={name: list(column) for name, column in earlier.history.items()},
            evaluations=list(earlier.evaluations),
            stop_reason=None,
            verdict=None,
            run_dir=self._folder.path if self._folder else None,
        )

    def _start_actors(self) -> None:
        pool, options, state = self._pool, self._options, self._state
        envs = self._envs if pool.can_copy else 1
        is_single = envs == 1 and (pool.is_local or options.actors == options.envs_per_actor == 1)
        state.single_env_actors = int(not pool.is_local) if is_single else None
        pool.logs = self._folder.logs if self._folder else None
        pool.entropy = (state.seed, state.history.steps)
        host = self._trainee.host
        pool.script = host.script() if host else None
        if options.cluster:
            with self._interrupts:
                pool.site = self._join(options.cluster)
        if host:
            actors = given_or(options.actors, cores_of(pool.site))
            if self._budget.episodes is not None:
                pool.shares = share_out(max(0, int(self._budget.episodes_left)), actors)
            self._options = options = dataclasses.replace(
                options, actors=len(pool.shares) or actors
            )
        pool.staff(first_actors(options, pool.site, is_script=bool(host)), envs, 0)
        # A head start would come before what the user's `on_train_begin` changes in the env.
        is_early = not self._observers.changes_before_training
        self._head_start = give_head_start(self._trainee, options, pool) if is_early else []

    def _join(self, address: str) -> Cluster:
        envs = filter(None, [self._trainee.env, self._eval_env])
        code = [env.source.code for env in envs]
        code += [self._trainee.host.users_code()] if self._trainee.host else []
        log = self._folder.logs / "ray.log" if self._folder else None
        return Cluster(address, code, self._options.cluster_files, log, "actor")

    def _write_config(self) -> None:
        if self._folder:
            if advice := self._trainee.loading_advice():
                warnings.warn(advice, stacklevel=1)
            self._folder.write_config(
                {
                    **checkpoint.identity(self._trainee, self._learner),
                    "env": self._trainee.env.source.name,
                    "seed": self._state.seed,
                    "settings": self._trainee.settings(),
                    "fit": self._options.as_dict(),
                }
            )

    def _new_view(self, notices: list[str | None]) -> RunView:
        trainee, state = self._trainee, self._state
        assert state.latest is not None
        names = {"algorithm": trainee.name, "env": trainee.env.source.name, "seed": state.seed}
        hparams = names | trainee.settings()
        return RunView(
            title=f"{trainee.name} on {trainee.env.source.name}, seed {state.seed}",
            folder=self._folder,
            evaluates=self._options.eval_every is not None,
            ranking=state.ranking,
            save=trainee.save,
            weights=state.latest,
            notices=[*filter(None, notices)],
            settings=hparams | self._options.as_dict(),
            hparams={} if self._observers.is_trial else hparams,  # A sweep writes its own.
        )

    def _train_and_end(self) -> None:
        trainee, state, history = self._trainee, self._state, self._state.history
        assert state.latest is not None
        view = self._new_view(
            [self._program.notice, *self._learner.engine.notices, *trainee.notices()]
        )
        view.stop_reason = self._stop_reason or view.stop_reason
        self._scoring = Scoring(state, trainee.env, self._eval_env, evaluates=view.evaluates)
        self._recorder = Recorder(trainee, self._budget, self._observers, view, self._started)
        first_step, error = history.steps, None
        try:
            state.has_live_envs = True
            self._train(view)
            is_own_end = trainee.host and not trainee.agent.stop_training
            history.stop_reason = self._budget.exhausted or (
                "returned" if is_own_end else view.stop_reason
            )
            if self._budget.exhausted or not view.is_paused:
                state.finished_budget = [self._budget.steps, self._budget.episodes]
        except BaseException as raised:
            history.stop_reason = _STOP_REASONS.get(type(raised), "error")
            error = raised if history.stop_reason == "error" else None
            if not isinstance(raised, StopRequested):
                raise
        finally:
            state.has_live_envs = False
            view.weights = state.latest
            with contextlib.ExitStack() as steps:  # Each runs even if an earlier one raises.
                steps.callback(self._keep_restored_weights)
                steps.callback(self._tell_end, error)
                steps.callback(self._close_pool)  # Before `on_train_end`, which may want the env.
                self._pool.dismiss()
                has_news = history.steps > first_step or state.finished_budget is not None
                if has_news and self._interrupts.count < 2:
                    if not isinstance(error, DivergenceError):
                        steps.callback(self._checkpoint, 0)
                    self._recorder.finish()

    def _train(self, view: RunView) -> None:
        history, budget = self._state.history, self._budget
        logs = {
            "step": history.steps,
            "updates": history.updates,
            "steps": budget.steps and max(0, budget.steps - budget.steps_spent),
            "episodes": budget.episodes and max(0, budget.episodes - budget.episodes_spent),
            "run_dir": history.run_dir,
            "devices": devices.describe(self._learner.strategy),
        }
        watch = self._new_env_watch()
        with watch.around_callbacks() if watch else contextlib.nullcontext():
            self._observers.begin(self._trainee.agent, view, logs)
        self._trainee.prepare()  # Again, for weights that `on_train_begin` has set.
        run = Run(
            self._trainee,
            self._options,
            self._eval_env,
            budget,
            self._pool,
            self._learner,
            self._program,
            self._recorder,
            Controls(self._interrupts, self._stop_requested, self._checkpoint),
            self._scoring,
            watch,
            plays_baseline=not self._observers.is_trial,  # A sweep has surveyed the env.
        )
        with contextlib.closing(run):
            run.train(self._head_start)

    def _new_env_watch(self) -> EnvWatch | None:
        def pass_on(changes: EnvChanges, alters_task: list[bool]) -> None:
            self._pool.change_envs(changes)
            self._scoring.follow(alters_task)

        if self._trainee.host or not self._observers.has_users:
            return None
        return EnvWatch(
            (self._trainee.env, self._eval_env),
            pass_on,
            is_stepped_here=self._pool.is_local,
            may_use_clock=not self._options.is_sync,
        )

    def _keep_restored_weights(self) -> None:
        """Keras's `EarlyStopping` sets them after the last checkpoint."""
        if self._observers.restores_weights and self._state.finished_budget is not None:
            self._trainee.prepare()
            self._checkpoint(0)

    def _close_pool(self) -> None:
        self._pool.close(CLOSE_SECONDS if self._interrupts.count < 2 else 0)
        if self._pool.is_local:
            self._scoring.note_stepped()

    def _tell_end(self, error: BaseException | None) -> None:
        history = self._state.history
        self._recorder.update_seconds()
        self._observers.end(
            {
                "step": history.steps,
                "updates": history.updates,
                "seconds": history.seconds,
                "stop_reason": history.stop_reason,
                "error": error,
            }
        )

    def _checkpoint(self, unbooked_updates: int) -> None:
        if self._folder is None or self._options.checkpoint_every is None:
            return
        try:
            self._recorder.update_seconds()
            self._observers.flush()
            checkpoint.save(self._trainee, self._learner, self._folder, unbooked_updates)
        except RunError as error:
            warnings.warn(
                f"A checkpoint could not be written, so the one before it stays. {error}",
                stacklevel=1,
            )

    def _status(self) -> dict[str, Any]:
        """What `krp status` shows. Another thread calls this, so it only reads."""
        history, best = self._state.history, self._state.ranking.candidates[:1]
        return {
            "step": history.steps,
            "episodes": len(history.history["step"]),
            "fraction": min(1.0, self._budget.fraction),
            "restarts": history.restarts,
            "checkpoint": self._state.saved.number,
            "stop_reason": history.stop_reason,
            "verdict": history.verdict,
            "best": [{"score": c.score, "step": c.step, "monitor": c.monitor} for c in best],
        }


def _check_room_for(actors: int) -> None:
    if actors > (most := total_memory() // _LEAST_ACTOR_BYTES):
        raise ValueError(
            f"`actors={actors}` needs more than this machine's {total_memory() / 1e9:.0f} GB of "
            f"memory, which holds at most {most:,}. Use fewer, or a `cluster`."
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
