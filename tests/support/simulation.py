"""A real `Trainer` on a fake clock, pool and learner, so that hours of a run take milliseconds."""

import collections
import heapq
import itertools
import types

import numpy as np
import toy_envs

import keras_rl_parallel as krp
from keras_rl_parallel.actors.messages import Episode, EvaluatedEpisode, Fault, Result
from keras_rl_parallel.actors.programs import blank_model
from keras_rl_parallel.actors.requests import RequestTable
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.callbacks.base import RunInfo
from keras_rl_parallel.learner.base import BlockDone, BlockResult
from keras_rl_parallel.networks.weights import Snapshot
from keras_rl_parallel.replay.chunk import TERMINATED, Chunk
from keras_rl_parallel.runtime.process import Node
from keras_rl_parallel.training.callback_list import CallbackList
from keras_rl_parallel.training.evaluations import Evaluations
from keras_rl_parallel.training.options import Budget, FitOptions
from keras_rl_parallel.training.scoring import Scoring
from keras_rl_parallel.training.session import Session
from keras_rl_parallel.training.trainer import Trainer


class Clock:
    """Time that passes only from one event to the next."""

    def __init__(self):
        self.now, self._events, self._numbers = 0.0, [], itertools.count()

    def __call__(self):
        return self.now

    def at(self, moment, event):
        heapq.heappush(self._events, (moment, next(self._numbers), event))

    def advance(self):
        assert self.now < 1e6, "The trainer waits for something that will never come."
        if not self._events:
            self.now += 1000
            return
        self.now, _, event = heapq.heappop(self._events)
        event()


class FakePool:
    """Actors whose episodes last one step, which takes `step_seconds(actor)`.

    `fails(actor, number)` says whether an actor's request of that number ends in a fault.
    """

    is_local = runs_single_copies = shares_simulator = retries_exhausted = False
    can_copy = True

    def __init__(self, clock, is_sync, step_seconds, fails):
        self.requests = RequestTable(ordered=is_sync)
        self.launcher = types.SimpleNamespace(nodes=[Node("here", 8, 0, 1 << 40)])
        self.running, self.sent, self.evaluated = 0, [], []
        self._clock, self._step_seconds, self._fails = clock, step_seconds, fails
        self._busy_until, self._counts = collections.Counter(), collections.Counter()

    def __len__(self):
        return self.running

    def resize(self, actors, envs, evaluation_envs):
        self.running = max(self.running, actors)

    def is_up(self, actor):
        return True

    def halt(self):
        pass

    def bytes_per_actor(self):
        return 1 << 20

    def cpu_seconds(self):
        return 0.0

    def send(self, actor, request, context=None):
        number, steps = self.requests.open(actor, request.steps, context), request.steps
        self.sent.append((actor, request, context))
        self.evaluated += [(job, seed) for job in request.evaluations for seed in job.seeds]
        seconds = steps * self._step_seconds(actor)
        self._busy_until[actor] = end = max(self._clock(), self._busy_until[actor]) + seconds
        self._counts[actor] += 1
        if self._fails(actor, self._counts[actor]):
            fault = Fault(actor, "It broke.", 1, request.evaluations, False, self.requests.open())
            replies = [Result(actor, number, done=True), fault]
        else:
            episodes = tuple(Episode(1.0, 1, end, {}) for end in range(1, steps + 1))
            played = tuple(
                EvaluatedEpisode(job.evaluation, seed, 1.0, 1, False)
                for job in request.evaluations
                for seed in job.seeds
            )
            replies = [Result(actor, number, True, chunk(actor, steps), episodes, played, seconds)]
        self._clock.at(end, lambda: [*map(self.requests.add, replies)])

    def receive(self):
        if not (due := self.requests.take()):
            self._clock.advance()
        return due or self.requests.take()


def chunk(actor, steps):
    """Each observation is the number of the actor that took the step."""
    seen, ones = np.full((steps, 2), actor, np.float32), np.ones(steps, int)
    fields = seen, 0 * ones, 1.0 * ones, ones, TERMINATED * ones, seen, actor * ones, ones < 0
    return Chunk(*fields, extras={"log_probability": -1.0 * ones}) if steps else None


class FakeLearner:
    """A learner and its thread. Its one weight counts its updates."""

    batch_size, block_capacity, noise_size, updates_together = 4, 16, 0, 1

    def __init__(self, clock, pool, update_seconds):
        self.update_seconds = update_seconds
        self.updates, self.blocks, self.busy_seconds, self.diverges_at = 0, [], 0.0, np.inf
        self.moments = []  # At which each block ended.
        self._clock, self._pool, self._busy_until = clock, pool, 0.0

    def weights(self):
        return np.float32([self.updates if self.updates < self.diverges_at else np.nan])

    def predict(self, sample):
        return dict.fromkeys(("value", "next_value", "log_probability"), -sample.weights)

    def submit(self, request_id, sample):
        def finish():
            self.updates += count
            self.blocks.append(sample)
            self.moments.append(self._clock())
            result = BlockResult(self.weights(), {"loss": 0.0}, {})
            self._pool.requests.add(BlockDone(request_id, sample, lambda: result, seconds))

        seconds = (count := len(sample.weights)) * self.update_seconds
        self.busy_seconds += seconds
        self._busy_until = max(self._clock(), self._busy_until) + seconds
        self._clock.at(self._busy_until, finish)

    def then(self, job):
        self._clock.at(max(self._clock(), self._busy_until), job)

    def await_idle(self):
        while self._clock() < self._busy_until:
            self._clock.advance()
        return True

    close = await_idle


class Simulation:
    """One call of `fit`. `checkpoints` has each one's time, and the updates that it missed."""

    def __init__(
        self,
        step_seconds=lambda actor: 0.01,
        update_seconds=0.001,
        fails=lambda actor, number: False,
        callbacks=(),
        settings=(),
        algorithm=krp.D3QN,
        first_step=0,
        **options,
    ):
        plain = {"normalize_observations": False, "reward_scale": 1}
        if algorithm is krp.D3QN:
            plain |= {
                "warmup_steps": 100,
                "updates_per_step": 0.5,
                "n_step": 1,
                "prioritized": False,
            }
        self.agent = agent = algorithm(toy_envs.Match, seed=0, **plain | dict(settings))
        quiet = {"run_dir": None, "keep_best": 0, "verbose": 0, "eval_every": None}
        options, run, session = FitOptions(**quiet | options), run_of(agent), Session()
        self.clock, self.history, self.checkpoints = Clock(), run.history, []
        self.pool = pool = FakePool(self.clock, options.is_sync, step_seconds, fails)
        pool.resize(1 if options.actors == "auto" else options.actors, 1, 0)
        run.open_replay(options.steps, options.episodes)
        run.learner = self.learner = learner = FakeLearner(self.clock, pool, update_seconds)
        run.state.latest = weights = Snapshot(learner.weights(), 0)
        evaluates = options.eval_every is not None
        callbacks = CallbackList(callbacks, options, agent, session.interrupts)
        callbacks.set_run(
            RunInfo("", None, evaluates, run.state.ranking, None, None, weights, [], {}, {})
        )
        callbacks.run_info.plays_baseline = False
        budget = Budget.of(options, run.history)
        run.history.steps = first_step  # As in a resumed run.
        scoring = Scoring(run.state, run.env, None, evaluates=evaluates)
        self.trainer = Trainer(
            run,
            options,
            budget,
            pool,
            learner,
            blank_model(2).program,
            Evaluations(run, options, budget, scoring, callbacks, 1),
            callbacks,
            session,
            self._checkpoint,
            self.clock,
        )

    def train(self):
        self.trainer.train()
        return self

    def _checkpoint(self, uncounted_updates):
        missed = self.learner.updates - self.history.updates - uncounted_updates
        self.checkpoints.append((self.clock(), missed))
