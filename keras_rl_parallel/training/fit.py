"""Sets one call of `fit` up around its trainer, and takes it down again whatever happens."""

import contextlib
import dataclasses
import os
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_rl_parallel.actors.controller import names_code
from keras_rl_parallel.actors.messages import ActorSetup, EnvChanges, Request
from keras_rl_parallel.actors.policies import random_policy
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.actors.programs import Program, blank_model
from keras_rl_parallel.callbacks.base import RunInfo
from keras_rl_parallel.common.backend import is_loaded, refuse_forked_tensorflow
from keras_rl_parallel.common.console import say
from keras_rl_parallel.common.errors import DivergenceError, RunError
from keras_rl_parallel.common.machine import CLOSE_SECONDS, total_memory
from keras_rl_parallel.common.settings import as_path, given_or
from keras_rl_parallel.envs.source import InspectedEnv
from keras_rl_parallel.io.checkpoints import CheckpointFiles
from keras_rl_parallel.io.files import set_aside
from keras_rl_parallel.io.run_folder import RunFolder
from keras_rl_parallel.learner.base import LearnerThread
from keras_rl_parallel.replay.recordings import Recording
from keras_rl_parallel.runtime.cluster.address import require_ray
from keras_rl_parallel.runtime.cluster.code_bundle import files_listed_as
from keras_rl_parallel.runtime.cluster.launcher import ClusterLauncher
from keras_rl_parallel.training import checkpoint
from keras_rl_parallel.training.callback_list import CallbackList
from keras_rl_parallel.training.env_watch import EnvWatch
from keras_rl_parallel.training.evaluate import inspect_for
from keras_rl_parallel.training.evaluations import FIRST_SEED, Evaluations
from keras_rl_parallel.training.metrics import has_action_shares
from keras_rl_parallel.training.options import Budget, FitOptions
from keras_rl_parallel.training.recorded_data import read_recordings
from keras_rl_parallel.training.results import History
from keras_rl_parallel.training.run import LiveEnvs, Run
from keras_rl_parallel.training.scoring import Scoring, is_finished_on
from keras_rl_parallel.training.session import Session
from keras_rl_parallel.training.state import SavedSoFar
from keras_rl_parallel.training.teacher import Teacher
from keras_rl_parallel.training.trainer import Collecting, Trainer

_LEAST_ACTOR_BYTES = 30_000_000


class Fit:
    """One call of `fit`. Making it checks the arguments, and `run` does the rest."""

    def __init__(
        self,
        run: Run,
        options: FitOptions,
        eval_env: Any,
        callbacks: Any,
        agent: Any,
        demonstrations: Any = None,
    ) -> None:
        """`agent` is only for the callbacks, which have it as `self.agent`."""
        self._started = time.monotonic()
        self._run, self._state, self._options = run, run.state, options
        self._env = env = run.require_env("fit")
        refuse_forked_tensorflow()
        # Like episodes, seconds are a budget whose steps are not known beforehand.
        run.open_replay(
            options.steps, options.episodes or (sys.maxsize if options.seconds else None)
        )
        self._session = Session()
        self._callbacks = CallbackList(callbacks, options, agent, self._session.interrupts)
        self._eval_env = _inspect_eval_env(eval_env, env)
        self._budget = Budget.of(options, History())
        self._teacher, self._recordings = _read_demonstrations(demonstrations, env, options)
        if self._teacher and not self._teacher.program.is_portable and options.actors != 0:
            raise ValueError(
                "The controller cannot be copied to actors, as it refers to something like a lock, "
                "a connection or an open file. Have it open that on its first call, or pass "
                "`actors=0`."
            )
        self._folder: RunFolder | None = None
        self._trainer: Trainer | None = None
        if options.cluster:
            require_ray()
            for name in options.cluster_files:
                files_listed_as(name)
        elif isinstance(options.actors, int):
            _check_room_for(options.actors)
        envs = given_or(options.envs_per_actor, 1)
        if env.vector_size and envs > 1:
            raise ValueError(
                "Each actor runs one vector env, whose own `num_envs` says how many envs that is. "
                "Leave out `envs_per_actor`."
            )
        source = f"num_envs={env.vector_size}" if env.vector_size else f"envs_per_actor={envs}"
        run.algorithm.check_envs_at_once(env.vector_size or envs, source)
        setup = ActorSetup(
            env=env.source,
            spaces=env.spaces,
            eval_env=self._eval_env.source if self._eval_env else None,
            max_episode_steps=options.max_episode_steps,
            reproducible=options.is_sync,
            is_remote=bool(options.cluster),
            copies_are_asked_for=envs > 1,
            may_act_at_random=run.may_act_at_random,
            recorded_seed=FIRST_SEED if self._callbacks.wants_clips else None,
        )
        self._pool = ActorPool(
            setup,
            local=options.actors == 0,
            step_timeout=options.step_timeout,
            may_shed_envs=options.envs_per_actor == "auto",
            marker=self._session.marker,
        )
        is_automatic = options.actors == "auto" and not (options.is_sync or options.cluster)
        may_check = is_automatic and setup.may_act_at_random
        self._pool.checks_processes = may_check and env.may_share_simulator

    def run(self) -> None:
        options, session = self._options, self._session
        with session.interrupts.installed(), self._in_folder(), contextlib.closing(self._pool):
            earlier_reason = None
            if options.resume and self._is_finished():
                is_same = is_finished_on(self._state, self._env, self._eval_env)
                if is_same or options.eval_every is None:
                    self._repair_finished_run()
                    return
                self._callbacks.agent.stop_training = True  # Its models are only scored again.
                earlier_reason = self._state.history.stop_reason
            if not self._callbacks.changes_before_training:
                self._env.source.edits.check_none_is_lost()
            self._open_history()
            with session.interrupts:
                self._take_demonstrations()
            steps = min(self._budget.steps_left, self._budget.guessed_steps)
            self._run.expect(steps, may_use_clock=not options.is_sync)
            try:
                with session.recording_end():
                    self._start_actors()
                    with session.interrupts:
                        self._run.prepare_learner()
                        program = self._run.program
            finally:
                self._state.history.stop_reason = session.stop_reason
            self._write_config()
            self._train_and_end(program, earlier_reason)

    @contextlib.contextmanager
    def _in_folder(self) -> Iterator[None]:
        """Find and lock the run's folder, and resume what it holds."""
        if self._options.run_dir is None:
            yield
            return
        state = self._state
        earlier, first_step = (state.folder, state.saved), self._steps_held
        with self._session.interrupts:
            folder, is_new = _find_folder(self._run, self._options)
        self._folder = folder
        try:
            with self._session.locked(folder, self._status):
                if is_new:
                    state.folder, state.saved = folder, SavedSoFar()
                elif self._options.resume:
                    checkpoint.restore(self._run, folder)
                    if not state.history.steps and folder.episodes.exists() and folder.has_results:
                        reason = "is of a start that ended before its first checkpoint"
                        set_aside(folder.episodes, reason)
                yield
        finally:
            if is_new and self._steps_held == first_step:
                folder.give_up()
                state.folder, state.saved = earlier

    @property
    def _steps_held(self) -> int:
        """A controller's steps are work too, which must not be lost."""
        return self._state.history.steps + (self._teacher.steps if self._teacher else 0)

    def _take_demonstrations(self) -> None:
        """Those that the run has already, as when a script is rerun, are not taken twice."""
        held = self._run.demonstrations
        held.recordings += [each for each in self._recordings if not held.has(each.source)]
        if self._teacher:
            self._teacher.skip_what_is_in(held)
        if self._teacher or held:
            self._run.start_from_demonstrations()

    def _is_finished(self) -> bool:
        """Whether a resumed run has nothing left to do."""
        budget = self._budget = dataclasses.replace(self._budget, history=self._state.history)
        finished = self._state.finished_budget
        # A callback may have ended the run early, and would again.
        is_same_call = finished == budget.terms
        return finished is not None and (is_same_call or budget.exhausted is not None)

    def _repair_finished_run(self) -> None:
        assert self._folder is not None and self._state.latest is not None
        try:
            self._callbacks.set_run(self._new_run_info([]))
            self._callbacks.on_finished_run()
            files = CheckpointFiles(self._folder.checkpoints)
            checkpoint.save_architecture(self._run, files, self._state.latest.weights)
            if not self._folder.read_config():
                self._write_config()
        except RunError as error:
            warnings.warn(f"A lost file of the run could not be made again. {error}", stacklevel=1)
        if self._options.verbose:
            say(f"This run is finished, at {self._state.history.steps:,} steps.")

    def _open_history(self) -> None:
        """Go on in a copy, so that the History which an earlier call returned stays as it was."""
        earlier, options = self._state.history, self._options
        self._state.finished_budget = None
        self._state.history = history = dataclasses.replace(
            earlier,
            history={name: list(column) for name, column in earlier.history.items()},
            evaluations=list(earlier.evaluations),
            stop_reason=None,
            verdict=None,
            run_dir=self._folder.path if self._folder else None,
        )
        self._seconds_at_start = history.seconds
        self._budget = Budget.of(options, history)

    def _start_actors(self) -> None:
        pool, options, state, run = self._pool, self._options, self._state, self._run
        has_one_env = given_or(options.envs_per_actor, 1) == 1 or not pool.can_copy
        is_single = has_one_env and (pool.is_local or options.actors == options.envs_per_actor == 1)
        state.single_env_actors = int(not pool.is_local) if is_single else None
        pool.logs = self._folder.logs if self._folder else None
        pool.setup = dataclasses.replace(pool.setup, entropy=(state.seed, state.history.steps))
        if options.cluster:
            code = [env.source.code for env in (self._env, self._eval_env) if env]
            code += run.actor_program.code() + (self._teacher.code if self._teacher else [])
            log = pool.logs and pool.logs / "ray.log"
            with self._session.interrupts:
                pool.supervisor.launcher = ClusterLauncher(
                    options.cluster, code, options.cluster_files, log, "actor"
                )
        self._options = run.actor_program.start_actors(pool, options, self._budget)
        # Early steps would come before what the user's `on_train_begin` changes in the env.
        if not self._callbacks.changes_before_training:
            self._start_warmup_early()

    def _start_warmup_early(self) -> None:
        """Let actors take random steps while TensorFlow loads. Their results wait in the pool.

        How far they get depends on a clock, and nothing can end them at a count of episodes.
        """
        run, options, pool, actions = self._run, self._options, self._pool, self._env.spaces.action
        is_fresh = not (is_loaded() or run.history.steps or pool.is_local or options.cluster)
        if not is_fresh or options.is_sync or options.episodes or not options.steps:
            return
        if run.algorithm.imitates:
            return
        assert run.buffer and run.schedule
        progress = run.progress(0)
        progress = progress._replace(schedule_steps=progress.schedule_steps or options.steps)
        most = min(
            options.steps,
            given_or(options.eval_every, options.steps),
            run.schedule.warmup_steps,
            run.buffer.storage.capacity // 2,
            run.algorithm.random_steps(progress),
        )
        steps, model = int(most // len(pool)), blank_model(actions.size)
        for actor in range(len(pool) if steps else 0):
            request = Request(steps, model, random_policy(actions), is_head_start=True)
            pool.send(actor, request, Collecting(None, is_random=True))

    def _write_config(self) -> None:
        if self._folder:
            if advice := self._run.loading_advice:
                warnings.warn(advice, stacklevel=1)
            described = {"env": self._env.source.name, "seed": self._state.seed}
            described |= {"env_kwargs": self._env.source.plain_kwargs}
            described |= {"settings": self._run.settings, "fit": self._options.as_dict()}
            self._folder.write_config(checkpoint.identity(self._run) | described)

    def _new_run_info(self, notices: list[str]) -> RunInfo:
        run, state, env = self._run, self._state, self._env.source.name
        assert state.latest is not None
        hparams = {"algorithm": run.algorithm.name, "env": env, "seed": state.seed}
        hparams |= run.settings
        return RunInfo(
            title=f"{run.algorithm.name} on {env}, seed {state.seed}",
            folder=self._folder,
            evaluates=self._options.eval_every is not None,
            ranking=state.ranking,
            save=run.save_model,
            optimizer=lambda: run.optimizer,
            weights=state.latest,
            notices=[*filter(None, notices)],
            settings=hparams | self._options.as_dict(),
            hparams=hparams,
            has_action_shares=has_action_shares(self._env.spaces.action),
        )

    def _train_and_end(self, program: Program, earlier_reason: str | None) -> None:
        run, state, budget, session = self._run, self._state, self._budget, self._session
        info, history, first_step = self._new_run_info(run.notices), run.history, self._steps_held
        info.stop_reason = earlier_reason or info.stop_reason
        self._callbacks.set_run(info)
        self._scoring = Scoring(state, self._env, self._eval_env, evaluates=info.evaluates)
        try:
            with session.recording_end():
                state.has_live_envs = True
                run.live_envs = LiveEnvs(self._pool, lambda: self._scoring.follow([True, False]))
                self._train(program)
                own_end = info.stop_reason if self._callbacks.should_stop else "returned"
                session.stop_reason = budget.exhausted or own_end
                if budget.exhausted or not info.is_paused:
                    state.finished_budget = budget.terms
        finally:
            history.stop_reason, state.has_live_envs = session.stop_reason, False
            run.live_envs = None
            info.weights = state.latest or info.weights
            with contextlib.ExitStack() as steps:  # Each runs even if an earlier one raises.
                steps.callback(self._keep_restored_weights)
                steps.callback(self._tell_end)
                steps.callback(self._close_pool)  # Before `on_train_end`, which may want the env.
                self._pool.supervisor.dismiss()
                has_advanced = self._steps_held > first_step or state.finished_budget is not None
                if has_advanced and session.interrupts.count < 2 and self._trainer:
                    if not isinstance(session.error, DivergenceError):
                        steps.callback(self._checkpoint, 0)
                    self._trainer.metrics.finish()

    def _train(self, program: Program) -> None:
        run, budget, callbacks, pool = self._run, self._budget, self._callbacks, self._pool
        assert run.learner is not None

        def pass_on(changes: EnvChanges, alters_task: list[bool]) -> None:
            pool.change_envs(changes)
            self._scoring.follow(alters_task)

        if callbacks.has_users:
            callbacks.env_watch = EnvWatch(
                (self._env, self._eval_env),
                pass_on,
                is_stepped_here=pool.is_local,
                may_use_clock=not self._options.is_sync,
            )
        logs = {
            "step": run.history.steps,
            "updates": run.history.updates,
            "steps": budget.steps and max(0, int(budget.steps_left)),
            "episodes": budget.episodes and max(0, int(budget.episodes_left)),
            "seconds": budget.seconds and max(0.0, budget.seconds - budget.seconds_spent),
            "run_dir": run.history.run_dir,
            "devices": run.learner.summary,
        }
        with callbacks.calling(callbacks.run_info.weights):
            callbacks.on_train_begin(logs)
        self._env.source.edits.check_none_is_lost()
        learner = run.prepare_learner()  # Again, for weights that `on_train_begin` has set.
        limit = self._options.max_episode_steps or (self._eval_env or self._env).limit
        evaluations = Evaluations(run, self._options, budget, self._scoring, callbacks, limit)
        thread = LearnerThread(learner, pool.supervisor.post)
        self._update_seconds()
        budget.first_second += run.history.seconds - self._seconds_at_start
        self._trainer = Trainer(
            run,
            self._options,
            budget,
            pool,
            thread,
            program,
            evaluations,
            callbacks,
            self._session,
            self._checkpoint,
            teacher=self._teacher,
        )
        self._trainer.train()

    def _keep_restored_weights(self) -> None:
        """Keras's `EarlyStopping` sets them after the last checkpoint."""
        if self._callbacks.restores_weights and self._state.finished_budget is not None:
            self._run.prepare_learner()
            self._checkpoint(0)

    def _close_pool(self) -> None:
        self._pool.close(CLOSE_SECONDS if self._session.interrupts.count < 2 else 0)
        if self._pool.is_local:
            self._scoring.note_stepped()

    def _update_seconds(self) -> None:
        self._state.history.seconds = self._seconds_at_start + time.monotonic() - self._started

    def _tell_end(self) -> None:
        self._update_seconds()
        history = self._state.history
        logs = {name: getattr(history, name) for name in ("updates", "seconds", "stop_reason")}
        self._callbacks.on_train_end({"step": history.steps, **logs, "error": self._session.error})

    def _checkpoint(self, uncounted_updates: int) -> None:
        if self._folder is None or self._options.checkpoint_every is None:
            return
        try:
            self._update_seconds()
            self._callbacks.on_checkpoint()
            checkpoint.save(self._run, self._folder, uncounted_updates)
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


def _find_folder(run: Run, options: FitOptions) -> tuple[RunFolder, bool]:
    """The folder, and whether it was claimed just now."""
    state, run_dir = run.state, str(options.run_dir)
    own = state.folder if state.folder and state.folder.holds_run else None
    if run_dir == "auto" and own is None:
        name = f"{run.require_env('fit').source.name}-{run.algorithm.name}"
        return RunFolder.claim_new(name), True
    folder = own if own and run_dir == "auto" else RunFolder.at(run_dir)
    is_own = own is not None and own.path.resolve() == folder.path.resolve()
    if options.resume and folder.holds_run:
        checkpoint.check_fits(run, folder)
        if not is_own:
            checkpoint.check_has_one(folder)
        return folder, False
    if own is None or not is_own:
        return RunFolder.claim(Path(run_dir)), True
    if CheckpointFiles(own.checkpoints).newest() > state.saved.newest_seen:
        raise RunError(
            f"Another run has trained on in {own.path} since this agent did. Pass `resume=True` "
            "to go on from there, or choose another `run_dir`."
        )
    return own, False


def _read_demonstrations(
    given: Any, env: InspectedEnv, options: FitOptions
) -> tuple[Teacher | None, list[Recording]]:
    if callable(given) or names_code(given):
        return Teacher(given, env.spaces, options), []
    if options.demonstration_episodes != "auto" and not options.resume:
        raise ValueError(
            "`demonstration_episodes` says how long a controller plays. Pass one as "
            "`demonstrations`, or leave it out."
        )
    is_path = isinstance(given, str | os.PathLike) and options.run_dir
    if is_path and as_path(given).resolve() == as_path(options.run_dir).resolve():
        raise ValueError("A run has its own replay already. Leave out `demonstrations`.")
    return None, [] if given is None else read_recordings(given, env)


def _check_room_for(actors: int) -> None:
    if actors > (most := total_memory() // _LEAST_ACTOR_BYTES):
        raise ValueError(
            f"`actors={actors}` needs more than this machine's {total_memory() / 1e9:.0f} GB of "
            f"memory, which holds at most {most:,}. Use fewer, or a `cluster`."
        )


def _inspect_eval_env(eval_env: Any, env: InspectedEnv) -> InspectedEnv | None:
    if eval_env is None or eval_env is env.source.target:
        return None
    return inspect_for(eval_env, env.spaces, "eval_env")
