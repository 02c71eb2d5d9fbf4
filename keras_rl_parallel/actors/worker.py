"""What an actor does with its orders, the same in a process of its own or in the caller's."""

import contextlib
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_rl_parallel.actors.collector import Collector, Slot
from keras_rl_parallel.actors.evaluator import Evaluator
from keras_rl_parallel.actors.independence import Independence, check_independence
from keras_rl_parallel.actors.messages import EnvChanges, Order, Report, Setup, Staffing
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.common.randomness import GlobalRandomStream, draw_seed
from keras_rl_parallel.envs.changes import merged
from keras_rl_parallel.envs.checked import CheckedEnv
from keras_rl_parallel.envs.source import EnvSource

_IDLE_SLICE_SECONDS = 0.002
# Steps that an evaluation waits for a training episode with no time limit, before cutting it.
_FIRST_PATIENCE = 10_000
_ENDLESS = 1000  # A change does not wait for the end of a longer episode with no time limit.


def may_share(found: Independence, setup: Setup) -> bool:
    """Whether copies may share a process. A user who asks for that is believed until disproved."""
    is_believed = setup.copies_are_asked_for and found is Independence.UNKNOWN
    return is_believed or found is Independence.SHOWN


def alone(staffing: Staffing, found: Independence | None) -> Staffing:
    """With no two episodes at a time in a process."""
    spare = () if found is Independence.DISPROVED else staffing.spare or staffing.evaluation[:1]
    return Staffing(staffing.training[:1], is_checked=True, spare=spare)


class Worker:
    """Its methods yield reports and never send, so any channel can carry them."""

    def __init__(
        self, setup: Setup, place: str, announce: Callable[[str], None] = lambda phase: None
    ) -> None:
        self.halted = False  # Training is over; evaluation may go on.
        self.dismissed = False  # Nobody is listening any more.
        self.has_begun = False  # An order has arrived that ends a head start.
        self._setup = setup
        self._place = place
        self._announce = announce
        self._turns = 0
        self._has_runtime = False
        rng = np.random.default_rng([*setup.entropy, setup.actor, setup.life])
        self._globals = GlobalRandomStream(draw_seed(rng))
        self._collector = Collector(setup.spaces, rng, seed_every_episode=setup.reproducible)
        self._evaluator = Evaluator(setup.filmed_seed)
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

    @property
    def has_idle_work(self) -> bool:
        return (
            bool(self._evaluator.jobs and self._evaluation_indices) and not self._setup.reproducible
        )

    @property
    def calls(self) -> int:
        """A number that changes whenever an env is called."""
        return sum(1 + env.calls for env in self._envs)

    @property
    def _envs(self) -> list[CheckedEnv]:
        training = (slot.env for slot in self._collector.slots)
        return [*training, *self._evaluation_envs, *self._spare_envs]

    @property
    def _has_moved(self) -> bool:
        return bool(self._folders_of_copies - {self._folder})

    @property
    def _evaluation_source(self) -> EnvSource:
        """Training copies are not told to draw, which slows some envs down."""
        source = self._setup.eval_env or self._setup.env
        return source if self._setup.filmed_seed is None else source.rendering()

    def handle(self, command: Staffing | Order | EnvChanges) -> Iterator[Report]:
        if isinstance(command, EnvChanges):
            self._take_changes(command)
        elif isinstance(command, Staffing):
            if command.needs_check and self._independence is None:
                self._independence = self._check_copies(command)
                yield self._report(None, independence=self._independence)
            is_alone = self._independence and not may_share(self._independence, self._setup)
            command = alone(command, self._independence) if is_alone else command
            has_more = self._evaluation_envs or self._collector.slots[1:]
            if len(command.training) == 1 and not command.evaluation and has_more:
                yield from self._keep_to_one_copy()
            self._staff(command)
        else:
            yield from self._fill(command)

    def use_idle_time(self) -> Iterator[Report]:
        _, evaluated = self._evaluator.advance(self._own_envs(), seconds=_IDLE_SLICE_SECONDS)
        if evaluated:
            yield self._report(None, evaluated=evaluated)

    def close(self) -> None:
        for env in self._envs:
            try:
                env.close()
            except EnvError as error:
                warnings.warn(str(error), stacklevel=1)  # The others must still be closed.
        if self._has_moved:
            os.chdir(self._folder)

    def _check_copies(self, staffing: Staffing) -> Independence:
        """With two for training and two for evaluation at most. They all start afresh after it."""
        self._staff(Staffing(staffing.training[:2], staffing.evaluation[:2]))
        self._own_envs()
        found = Independence.DISPROVED
        if len(self._folders_of_copies) == 1:
            found = check_independence(
                self._envs,
                may_use_clock=not self._setup.reproducible,
                may_play=self._setup.may_act_at_random,
            )
        for slot in self._collector.slots:
            slot.observation, slot.seeded = None, False
        for env in self._envs:
            env.seeds_generators = True
        return found

    def _keep_to_one_copy(self) -> Iterator[Report]:
        """All are closed, as closing one may close a simulator that they share."""
        while self._evaluator.is_playing:
            yield from self.use_idle_time()
        self.close()
        self._collector.slots.clear()
        self._evaluation_envs.clear()
        self._spare_envs.clear()

    def _take_changes(self, changes: EnvChanges) -> None:
        self._changes = self._changes.then(changes)
        for_evaluation = changes.eval_env if self._setup.eval_env else changes.env
        for env in self._envs:
            is_evaluating = all(env is not slot.env for slot in self._collector.slots)
            env.changes = merged(env.changes, for_evaluation if is_evaluating else changes.env)

    def _staff(self, staffing: Staffing) -> None:
        self._evaluation_indices, self._spare_indices = staffing.evaluation, staffing.spare
        slots = self._collector.slots
        with self._globals:
            for index in staffing.training[len(slots) :]:
                slots.append(Slot(index, self._make(self._setup.env, index)))

    def _make(self, source: EnvSource, index: int) -> CheckedEnv:
        self._announce("starting")
        if self._has_moved:
            os.chdir(self._folder)
        env = source.make(index, limit=self._setup.max_episode_steps, place=self._place)
        self._folders_of_copies.add(Path.cwd())
        is_eval_env = self._setup.eval_env and source is not self._setup.env
        env.changes = self._changes.eval_env if is_eval_env else self._changes.env
        self._announce("busy")
        if not env.spaces.fits(self._setup.spaces):
            env.close()
            raise EnvError(
                f"The env in {self._place} has {env.spaces}, but the agent has "
                f"{self._setup.spaces}. Every copy needs the same spaces."
            )
        if any(env.given is other.given for other in self._envs):
            raise EnvError(
                f"{source.name} returned the same env twice. Make a new one in each call, "
                "or pass `envs_per_actor=1`."
            )
        return env

    def _fill(self, order: Order) -> Iterator[Report]:
        self._load_runtime(order)
        if order.policy is not None:
            self._forward = order.policy.compile()
        self._evaluator.add(order.evaluations)
        if self._evaluation_indices:
            yield from self._evaluate_beside_training(order)
        remaining = order.steps
        while remaining and not self._is_cut_short(order):
            if self._awaits_training_env() and self._can_borrow_training_env():
                yield from self._evaluate_in_place_of_training(order)
            assert self._forward is not None
            started = time.perf_counter()
            with self._globals:
                chunk, episodes, step_seconds, error = self._collector.collect(
                    remaining, self._forward, order.exploration, self._send_rule(order)
                )
            remaining -= len(chunk)
            for slot in self._collector.slots:
                if slot.env.changes and not slot.env.limit and slot.env.episode_length > _ENDLESS:
                    slot.env.take_changes()
            if self._awaits_training_env():
                self._steps_evaluation_waited += len(chunk)
            done = not remaining and not order.finish_evaluations
            timing = {
                "step_seconds": step_seconds,
                "collecting_seconds": time.perf_counter() - started,
            }
            yield self._report(order.ticket, done=done, chunk=chunk, episodes=episodes, **timing)
            if error:
                raise error
            if done:
                return
        if order.finish_evaluations and self._awaits_training_env():
            yield from self._evaluate_in_place_of_training(order)
        yield self._report(order.ticket, done=True)

    def _is_cut_short(self, order: Order) -> bool:
        return self.halted or (order.is_head_start and self.has_begun)

    def _report(self, ticket: int | None, **fields: Any) -> Report:
        seconds, self._evaluator.seconds = self._evaluator.seconds, 0.0
        return Report(self._setup.actor, ticket, evaluating_seconds=seconds, **fields)

    def _load_runtime(self, order: Order) -> None:
        """Importing one takes seconds, which must not pass for a hung step."""
        policy = order.policy or next((job.policy for job in order.evaluations), None)
        if policy and not (self._has_runtime or order.is_head_start):
            self._announce("starting")
            policy.compile()
            self._announce("busy")
            self._has_runtime = True

    def _send_rule(self, order: Order) -> Callable[[bool], bool]:
        seconds = math.inf if self._setup.reproducible else self._setup.send_seconds
        deadline = time.monotonic() + seconds
        awaited = self._awaits_training_env()
        # A successor's chunks start small and double, so that if deaths are frequent, most of its
        # steps are sent before the next.
        last_turn = 2 * self._turns + 1 if self._setup.life else math.inf

        def should_send(episode_ended: bool) -> bool:
            self._turns += 1
            is_due = self._turns >= last_turn or time.monotonic() > deadline
            return is_due or self._is_cut_short(order) or (awaited and episode_ended)

        return should_send

    def _awaits_training_env(self) -> bool:
        return bool(self._evaluator.jobs) and not self._evaluation_indices

    def _can_borrow_training_env(self) -> bool:
        """Between episodes, or when the training episode seems never to end."""
        slot = self._collector.slots[0]
        is_endless = slot.env.limit is None and self._steps_evaluation_waited >= self._patience
        return slot.observation is None or is_endless

    def _evaluate_beside_training(self, order: Order) -> Iterator[Report]:
        """Give the newest job as many steps as training gets, after finishing older ones."""
        if self._evaluator.jobs:
            leave = 0 if order.finish_evaluations else 1
            yield from self._finish_jobs(order, self._own_envs(), leave)
        steps = order.steps
        while self._evaluator.jobs and steps > 0:
            taken, evaluated = self._evaluator.advance(self._own_envs(), steps=steps)
            steps -= taken
            if evaluated:
                yield self._report(order.ticket, evaluated=evaluated)

    def _evaluate_in_place_of_training(self, order: Order) -> Iterator[Report]:
        slot = self._collector.slots[0]
        if slot.observation is not None:
            self._patience *= 2  # So that episodes which are merely long do get to end.
        # Unless it is seeded anew, training would repeat its episodes after each evaluation.
        slot.observation, slot.seeded = None, False
        self._steps_evaluation_waited = 0
        if self._setup.eval_env is None:
            yield from self._finish_jobs(order, [slot.env], leave=0)
            return
        if self._spare_indices:
            for index in self._spare_indices[len(self._spare_envs) :]:
                with GlobalRandomStream(0):
                    self._spare_envs.append(self._make(self._evaluation_source, index))
            yield from self._finish_jobs(order, self._spare_envs, leave=0)
            return
        # Only one env may be alive, so the two take turns.
        self._collector.slots.pop().env.close()
        with GlobalRandomStream(0):
            env = self._make(self._evaluation_source, slot.index)
        with contextlib.closing(env):
            yield from self._finish_jobs(order, [env], leave=0)
        if not order.finish_evaluations:
            self._staff(Staffing((slot.index,)))

    def _finish_jobs(self, order: Order, envs: list[CheckedEnv], leave: int) -> Iterator[Report]:
        while len(self._evaluator.jobs) > leave:
            _, evaluated = self._evaluator.advance(envs, seconds=self._setup.send_seconds)
            yield self._report(order.ticket, evaluated=evaluated)

    def _own_envs(self) -> list[CheckedEnv]:
        for index in self._evaluation_indices[len(self._evaluation_envs) :]:
            with GlobalRandomStream(0):
                self._evaluation_envs.append(self._make(self._evaluation_source, index))
        return self._evaluation_envs
