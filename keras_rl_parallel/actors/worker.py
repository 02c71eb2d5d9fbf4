"""What an actor does with its requests, the same in a process of its own or in the caller's."""

import collections
import contextlib
import itertools
import math
import os
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_rl_parallel.actors.controller import ControllerPolicy
from keras_rl_parallel.actors.evaluator import Evaluator
from keras_rl_parallel.actors.independence import check_independence, random_play
from keras_rl_parallel.actors.messages import (
    ActorSetup,
    Called,
    Command,
    EnvAssignment,
    EnvCall,
    EnvChanges,
    Failure,
    Halt,
    Independence,
    Probe,
    Request,
    Result,
)
from keras_rl_parallel.actors.rollout import Collector
from keras_rl_parallel.actors.vector_rollout import VectorCollector
from keras_rl_parallel.common import pickling
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.common.randomness import GlobalRandomStream, draw_seed
from keras_rl_parallel.envs.changes import merged
from keras_rl_parallel.envs.checked import CheckedEnv
from keras_rl_parallel.envs.edits import Edit
from keras_rl_parallel.envs.source import EnvSource
from keras_rl_parallel.envs.vector import CheckedVectorEnv

_IDLE_SLICE_SECONDS = 0.002
# Steps that an evaluation waits for a training episode with no time limit, before cutting it.
_FIRST_PATIENCE = 10_000
_ENDLESS = 1000  # A change does not wait for the end of a longer episode with no time limit.


def may_share(found: Independence, setup: ActorSetup) -> bool:
    """Whether copies may share a process. A user who asks for that is believed until disproved."""
    is_believed = setup.copies_are_asked_for and found is Independence.UNKNOWN
    return is_believed or found is Independence.SHOWN


def alone(assignment: EnvAssignment, found: Independence | None) -> EnvAssignment:
    """With no two episodes at a time in a process."""
    spare = () if found is Independence.DISPROVED else assignment.spare or assignment.evaluation[:1]
    return EnvAssignment(assignment.training[:1], is_checked=True, spare=spare)


class Worker:
    """Carries out an actor's commands. It yields results, so that any channel can carry them."""

    def __init__(
        self, setup: ActorSetup, place: str, announce: Callable[[str], None] = lambda phase: None
    ) -> None:
        self.halted = False  # Training is over; evaluation may go on.
        self.dismissed = False  # Nobody is listening any more.
        self.has_begun = False  # A request has arrived that ends a head start.
        self.setup = setup
        self.place = place
        self.announce = announce
        self._turns = 0
        self._has_runtime = self._is_demonstrating = False
        self.rng = rng = np.random.default_rng([*setup.entropy, setup.actor, setup.restarts])
        self.globals = GlobalRandomStream(draw_seed(rng))
        self._collector = Collector(setup.spaces, rng, seed_every_episode=setup.reproducible)
        self._evaluator = Evaluator(setup.recorded_seed)
        self._forward: Callable[[Array], Array] | None = None
        self._evaluation_indices: tuple[int, ...] = ()
        self._evaluation_envs: list[CheckedEnv] = []
        self._spare_indices: tuple[int, ...] = ()
        self._spare_envs: list[CheckedEnv] = []
        self._steps_evaluation_waited = 0
        self._patience = _FIRST_PATIENCE
        self._changes = setup.changes
        self._folder = Path.cwd()
        self._folders_of_copies: set[Path] = set()  # An env may change the working folder.
        self._independence: Independence | None = None
        self._probe: Iterator[Any] = iter(())

    @property
    def has_idle_work(self) -> bool:
        return (
            bool(self._evaluator.jobs and self._evaluation_indices) and not self.setup.reproducible
        )

    @property
    def calls(self) -> int:
        """A number that changes whenever an env is called."""
        return sum(1 + env.calls for env in self._envs)

    @property
    def _envs(self) -> list[CheckedEnv]:
        return [*self._collector.envs, *self._evaluation_envs, *self._spare_envs]

    @property
    def _has_moved(self) -> bool:
        return bool(self._folders_of_copies - {self._folder})

    @property
    def _evaluation_source(self) -> EnvSource:
        """Training copies are not told to draw, which slows some envs down."""
        source = self.setup.eval_env or self.setup.env
        return source if self.setup.recorded_seed is None else source.rendering()

    def handle(self, command: Command) -> Iterator[Result]:
        if isinstance(command, EnvChanges):
            self._take_changes(command)
        elif isinstance(command, Edit):
            self.setup.env.edits.add(command)
        elif isinstance(command, EnvCall):
            yield self._result(None, called=self._call(command.edit))
        elif isinstance(command, Probe):
            yield self._result(None, trace=self._play_probe(command))
        elif isinstance(command, EnvAssignment):
            if command.needs_check and self._independence is None:
                self._independence = self._check_copies(command)
                yield self._result(None, independence=self._independence)
            is_alone = self._independence and not may_share(self._independence, self.setup)
            command = alone(command, self._independence) if is_alone else command
            has_more = self._evaluation_envs or self._collector.envs[1:]
            if len(command.training) == 1 and not command.evaluation and has_more:
                yield from self._keep_to_one_copy()
            self._assign(command)
        elif isinstance(command, Request):
            yield from self._fill(command)

    def use_idle_time(self) -> Iterator[Result]:
        _, evaluated = self._evaluator.advance(self._own_envs(), seconds=_IDLE_SLICE_SECONDS)
        if evaluated:
            yield self._result(None, evaluated=evaluated)

    def close(self) -> None:
        for env in self._envs:
            try:
                env.close()
            except EnvError as error:
                warnings.warn(str(error), stacklevel=1)  # The others must still be closed.
        if self._has_moved:
            os.chdir(self._folder)

    def _check_copies(self, assignment: EnvAssignment) -> Independence:
        """With two for training and two for evaluation at most. They all start afresh after it."""
        self._assign(EnvAssignment(assignment.training[:2], assignment.evaluation[:2]))
        self._own_envs()
        found = Independence.DISPROVED
        if len(self._folders_of_copies) == 1:
            found = check_independence(
                self._envs,
                may_use_clock=not self.setup.reproducible,
                may_play=self.setup.may_act_at_random,
            )
        self._collector.drop_episodes()
        for env in self._envs:
            env.seeds_generators = True
        return found

    def _play_probe(self, probe: Probe) -> list[Any]:
        env = self._collector.envs[0]
        if probe.seed is not None:
            self._probe = random_play(env, probe.seed)
        else:
            env.seeds_generators = False  # As in a play with no pause.
        with GlobalRandomStream(0):
            trace = list(itertools.islice(self._probe, probe.steps))
        self._collector.drop_episodes()
        env.seeds_generators = True
        return trace

    def _keep_to_one_copy(self) -> Iterator[Result]:
        """All are closed, as closing one may close a simulator that they share."""
        while self._evaluator.is_playing:
            yield from self.use_idle_time()
        self.close()
        self._collector.drop_envs()
        self._evaluation_envs.clear()
        self._spare_envs.clear()

    def _call(self, edit: Edit) -> Called:
        """A mistake in the call is the caller's to hear of, and no reason for a restart."""
        try:
            with self.globals:
                replies = [env.call(edit) for env in self._collector.envs]
            results = [pickling.dumps(each) for found, _ in replies for each in found]
        except EnvError as error:
            return Called([], edit, str(error))
        except Exception as error:
            return Called([], edit, f"What `{edit.name}` returned cannot be copied ({error}).")
        return Called(results, next((done for _, done in replies if done.effects), edit))

    def _take_changes(self, changes: EnvChanges) -> None:
        self._changes = self._changes.then(changes)
        for_evaluation = changes.eval_env if self.setup.eval_env else changes.env
        for env in self._envs:
            is_evaluating = env not in self._collector.envs
            env.changes = merged(env.changes, for_evaluation if is_evaluating else changes.env)

    def _assign(self, assignment: EnvAssignment) -> None:
        self._evaluation_indices, self._spare_indices = assignment.evaluation, assignment.spare
        with self.globals:
            for index in assignment.training[len(self._collector.envs) :]:
                env = self._make(self.setup.env, index)
                if isinstance(env, CheckedVectorEnv) and not self._collector.envs:
                    self._collector = VectorCollector(self.setup.spaces, self.rng)
                self._collector.add(env)
                self._collector.indices.append(index)

    def _make(self, source: EnvSource, index: int) -> CheckedEnv:
        self.announce("starting")
        if self._has_moved:
            os.chdir(self._folder)
        env = source.make(index, limit=self.setup.max_episode_steps, place=self.place)
        self._folders_of_copies.add(Path.cwd())
        is_eval_env = self.setup.eval_env and source is not self.setup.env
        env.changes = self._changes.eval_env if is_eval_env else self._changes.env
        self.announce("busy")
        if not env.spaces.fits(self.setup.spaces):
            env.close()
            raise EnvError(
                f"The env in {self.place} has {env.spaces}, but the agent has "
                f"{self.setup.spaces}. Every copy needs the same spaces."
            )
        if any(env.given is other.given for other in self._envs):
            raise EnvError(
                f"{source.name} returned the same env twice. Make a new one in each call, "
                "or pass `envs_per_actor=1`."
            )
        return env

    def _fill(self, request: Request) -> Iterator[Result]:
        is_demonstrating = isinstance(request.policy, ControllerPolicy)
        if self._is_demonstrating and request.steps and not is_demonstrating:
            self._collector.drop_episodes()  # Or the controller would have a share in a return.
            self._has_runtime = False
        self._is_demonstrating = is_demonstrating if request.steps else self._is_demonstrating
        self._load_runtime(request)
        if request.model is not None:
            self._forward = request.model.compile()
        self._evaluator.add(request.evaluations)
        if self._evaluation_indices:
            yield from self._evaluate_beside_training(request)
        remaining = request.steps
        while remaining and not self._is_cut_short(request):
            if self._awaits_training_env() and self._can_borrow_training_env():
                yield from self._evaluate_in_place_of_training(request)
            assert self._forward is not None
            started = time.perf_counter()
            with self.globals:
                chunk, episodes, step_seconds, error = self._collector.collect(
                    remaining, self._forward, request.policy, self._send_rule(request)
                )
            remaining -= len(chunk)
            for env in self._collector.envs:
                if env.has_changes and not env.limit and env.episode_length > _ENDLESS:
                    env.take_changes()
            if self._awaits_training_env():
                self._steps_evaluation_waited += len(chunk)
            done = not remaining and not request.finish_evaluations
            timing = {
                "step_seconds": step_seconds,
                "collecting_seconds": time.perf_counter() - started,
            }
            yield self._result(
                request.request_id, done=done, chunk=chunk, episodes=episodes, **timing
            )
            if error:
                raise error
            if done:
                return
        if request.finish_evaluations and self._awaits_training_env():
            yield from self._evaluate_in_place_of_training(request)
        yield self._result(request.request_id, done=True)

    def _is_cut_short(self, request: Request) -> bool:
        return self.halted or (request.is_head_start and self.has_begun)

    def _result(self, request_id: int | None, **fields: Any) -> Result:
        seconds, self._evaluator.seconds = self._evaluator.seconds, 0.0
        return Result(self.setup.actor, request_id, evaluating_seconds=seconds, **fields)

    def _load_runtime(self, request: Request) -> None:
        """Importing one takes seconds, which must not pass for a hung step."""
        model = request.model or next((job.model for job in request.evaluations), None)
        if model and not (self._has_runtime or request.is_head_start):
            self.announce("starting")
            model.compile()
            self.announce("busy")
            self._has_runtime = True

    def _send_rule(self, request: Request) -> Callable[[bool], bool]:
        seconds = math.inf if self.setup.reproducible else self.setup.send_seconds
        deadline = time.monotonic() + seconds
        awaited = self._awaits_training_env()
        # A successor's chunks start small and double, so that if deaths are frequent, most of its
        # steps are sent before the next.
        last_turn = 2 * self._turns + 1 if self.setup.restarts else math.inf

        def should_send(episode_ended: bool) -> bool:
            self._turns += 1
            is_due = self._turns >= last_turn or time.monotonic() > deadline
            return is_due or self._is_cut_short(request) or (awaited and episode_ended)

        return should_send

    def _awaits_training_env(self) -> bool:
        return bool(self._evaluator.jobs) and not self._evaluation_indices

    def _can_borrow_training_env(self) -> bool:
        """Between episodes, or when the training episode seems never to end."""
        has_waited = self._steps_evaluation_waited >= self._patience
        is_endless = self._collector.envs[0].limit is None and has_waited
        return is_endless or not self._collector.is_playing[0]

    def _evaluate_beside_training(self, request: Request) -> Iterator[Result]:
        """Give the newest job as many steps as training gets, after finishing older ones."""
        if self._evaluator.jobs:
            leave = 0 if request.finish_evaluations else 1
            yield from self._finish_jobs(request, self._own_envs(), leave)
        steps = request.steps
        while self._evaluator.jobs and steps > 0:
            taken, evaluated = self._evaluator.advance(self._own_envs(), steps=steps)
            steps -= taken
            if evaluated:
                yield self._result(request.request_id, evaluated=evaluated)

    def _evaluate_in_place_of_training(self, request: Request) -> Iterator[Result]:
        training_env, own_index = self._collector.envs[0], self._collector.indices[0]
        if self._collector.is_playing[0]:
            self._patience *= 2  # So that episodes which are merely long do get to end.
        self._collector.drop_episodes()
        self._steps_evaluation_waited = 0
        if self.setup.eval_env is None:
            yield from self._finish_jobs(request, [training_env], leave=0)
            return
        if self._spare_indices:
            for index in self._spare_indices[len(self._spare_envs) :]:
                with GlobalRandomStream(0):
                    self._spare_envs.append(self._make(self._evaluation_source, index))
            yield from self._finish_jobs(request, self._spare_envs, leave=0)
            return
        # Only one env may be alive, so the two take turns.
        self._collector.drop_envs()
        training_env.close()
        with GlobalRandomStream(0):
            env = self._make(self._evaluation_source, own_index)
        with contextlib.closing(env):
            yield from self._finish_jobs(request, [env], leave=0)
        if not request.finish_evaluations:
            self._assign(EnvAssignment((own_index,)))

    def _finish_jobs(
        self, request: Request, envs: list[CheckedEnv], leave: int
    ) -> Iterator[Result]:
        while len(self._evaluator.jobs) > leave:
            _, evaluated = self._evaluator.advance(envs, seconds=self.setup.send_seconds)
            yield self._result(request.request_id, evaluated=evaluated)

    def _own_envs(self) -> list[CheckedEnv]:
        for index in self._evaluation_indices[len(self._evaluation_envs) :]:
            if self._evaluation_envs and isinstance(self._evaluation_envs[0], CheckedVectorEnv):
                break  # One plays many episodes at once.
            with GlobalRandomStream(0):
                self._evaluation_envs.append(self._make(self._evaluation_source, index))
        return self._evaluation_envs


class LocalActor:
    """The actor of `actors=0`: a worker that the calling thread runs when it is otherwise idle."""

    def __init__(self, setup: ActorSetup) -> None:
        self._worker = (setup.worker or Worker)(setup, "this process")
        self._commands: collections.deque[Command] = collections.deque()
        self._results: Iterator[Result] | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._results or self._commands or self._worker.has_idle_work)

    def send(self, command: Command) -> None:
        if isinstance(command, Halt):
            self._worker.halted = True
        else:
            self._commands.append(command)

    def work(self) -> Result | Failure | None:
        """Work for a moment, which may or may not end in a result."""
        if self._results is None:
            self._results = (
                self._worker.handle(self._commands.popleft())
                if self._commands
                else self._worker.use_idle_time()
            )
        try:
            result = next(self._results, None)
        except EnvError as error:
            return Failure(str(error))
        if result is None:
            self._results = None
        return result

    def close(self) -> None:
        if isinstance(self._results, Generator):
            self._results.close()
        self._worker.close()
