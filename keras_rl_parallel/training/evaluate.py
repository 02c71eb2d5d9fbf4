"""Scores a policy, in a pool of its own, in which each actor takes the next episode when free."""

import collections
import contextlib
import hashlib
import math
import secrets
from pathlib import Path
from typing import Any

from keras_rl_parallel.actors.messages import (
    ActorSetup,
    EvaluatedEpisode,
    EvaluationJob,
    Fault,
    Request,
    Result,
)
from keras_rl_parallel.actors.policies import Policy
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.actors.programs import ActorModel
from keras_rl_parallel.common.console import ProgressLine, ignoring_output_errors
from keras_rl_parallel.common.errors import EnvError, newer_format
from keras_rl_parallel.common.machine import usable_cores
from keras_rl_parallel.common.settings import given_or
from keras_rl_parallel.common.text import number
from keras_rl_parallel.envs.identity import note_stepped
from keras_rl_parallel.envs.source import EnvSource, InspectedEnv
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.io.files import append_to_journal, read_journal
from keras_rl_parallel.training import evaluations
from keras_rl_parallel.training.faults import FaultLog
from keras_rl_parallel.training.options import EvaluateOptions
from keras_rl_parallel.training.results import Evaluation
from keras_rl_parallel.training.run import Run

_FORMAT_VERSION = 1
_STORED = ("evaluation", "seed", "episode_return", "length", "capped")
_TRIES_PER_EPISODE = 4
_FAULTS_BEFORE_ANY_EPISODE = 12


def inspect_for(env: Any, spaces: Spaces, argument: str) -> InspectedEnv:
    """An env for an agent to be scored on."""
    inspected = EnvSource.of(env, argument).inspect()
    if not inspected.spaces.fits(spaces):
        raise ValueError(
            f"Expected `{argument}` to have the env's {spaces}. Received: {inspected.spaces}."
        )
    return inspected


def evaluate_run(run: Run, env: InspectedEnv, options: EvaluateOptions) -> Evaluation:
    """Play a run's latest weights."""
    longest = max(run.history.history["episode_length"], default=0)
    policy = run.policy(greedy=options.deterministic)
    model = run.models.live.for_actors()
    return evaluate_policy(model, policy, env, options, longest, run.may_act_at_random)


def evaluate_policy(
    model: ActorModel,
    policy: Policy,
    env: InspectedEnv,
    options: EvaluateOptions,
    longest_episode: int = 0,
    may_act_at_random: bool = True,
) -> Evaluation:
    """If the env may get random actions, its copies are first checked for a shared simulator."""
    cap = evaluations.cap_beyond(evaluations.LONGEST_EPISODE, longest_episode)
    job = EvaluationJob(0, model, policy, (), options.max_episode_steps or env.limit or cap)
    setup = ActorSetup(env.source, env.spaces, max_episode_steps=options.max_episode_steps)
    pool = ActorPool(setup, local=options.actors == 0, step_timeout=options.step_timeout)
    may_check = options.actors == "auto" and may_act_at_random
    pool.checks_processes = may_check and env.may_share_simulator
    scorecard = _Scorecard(digest := env.identity().digest, job, options)
    line = ProgressLine(bar=options.verbose == 1, unit="episodes")
    with ignoring_output_errors(), contextlib.ExitStack() as endings:
        if pool.is_local:
            endings.callback(lambda: note_stepped(digest, env.identity().digest))
        endings.callback(pool.close)
        endings.callback(line.close)
        if scorecard.unplayed:
            actors = given_or(options.actors, 1 if env.vector_size else usable_cores())
            at_once = env.vector_size or 1
            pool.resize(min(actors, math.ceil(len(scorecard.unplayed) / at_once)), 1, 0)
            _play(pool, job, scorecard, at_once, line if options.verbose else None)
    result = evaluations.gather(scorecard.played, options.episodes)
    evaluations.warn_of_gaps(result)
    if options.verbose:
        line.say(
            f"Mean return {number(result.mean)} +/- {number(result.ci95)} (95%), "
            f"std {number(result.std)}, over {len(result.returns)} episodes"
        )
    return result


class _Scorecard:
    """An evaluation's finished episodes. With a `run_dir` they are also on disk."""

    def __init__(self, env_digest: str, job: EvaluationJob, options: EvaluateOptions) -> None:
        self._file = None
        entries = []
        if options.run_dir is not None:
            terms = repr((env_digest, job.policy, job.cap, options.seed)).encode()
            name = hashlib.sha256(terms + job.model.weights.tobytes()).hexdigest()[:16]
            self._file = Path(options.run_dir).expanduser() / "evaluations" / f"{name}.jsonl"
            entries = read_journal(self._file)
        if entries and entries[0]["format_version"] > _FORMAT_VERSION:
            raise newer_format(self._file)
        # Fresh seeds lie below those that a run ranks its models on.
        fresh = secrets.randbelow(evaluations.FIRST_SEED // 2)
        first = entries[0]["first_seed"] if entries else given_or(options.seed, fresh)
        if self._file and not entries:
            append_to_journal(self._file, {"format_version": _FORMAT_VERSION, "first_seed": first})
        seeds = range(first, first + options.episodes)
        stored = {e["seed"]: EvaluatedEpisode(**e) for e in entries[1:] if e.get("seed") in seeds}
        self.played = list(stored.values())
        self.unplayed = collections.deque(seed for seed in seeds if seed not in stored)

    def add(self, episode: EvaluatedEpisode) -> None:
        self.played.append(episode)
        if self._file:
            append_to_journal(self._file, {name: getattr(episode, name) for name in _STORED})


def _play(
    pool: ActorPool, job: EvaluationJob, card: _Scorecard, at_once: int, line: ProgressLine | None
) -> None:
    faults = FaultLog(None)
    episodes = len(card.played) + len(card.unplayed)
    playing: dict[int, set[int]] = {}  # From an actor to its seeds.
    tries: collections.Counter[int] = collections.Counter()
    while card.unplayed or playing:
        for actor in range(len(pool)):
            if card.unplayed and actor not in playing and pool.is_up(actor):
                seeds = [card.unplayed.popleft() for _ in range(min(at_once, len(card.unplayed)))]
                playing[actor], jobs = set(seeds), (job.with_seeds(seeds),)
                pool.send(actor, Request(evaluations=jobs, finish_evaluations=True))
        for event, _ in pool.receive():
            if isinstance(event, Result) and event.evaluated:
                for episode in event.evaluated:
                    card.add(episode)
                    playing[event.actor].remove(episode.seed)
                if not playing[event.actor]:
                    del playing[event.actor]
            elif isinstance(event, Fault):
                faults.add(event, 0)
                for seed in sorted(playing.pop(event.actor) if event.unfinished else ()):
                    tries[seed] += 1
                    card.unplayed += [seed] if tries[seed] < _TRIES_PER_EPISODE else []
                is_over = tries.total() >= _FAULTS_BEFORE_ANY_EPISODE * at_once or not (
                    card.unplayed or playing
                )
                if is_over and not card.played:
                    raise EnvError(f"No evaluation episode could be finished. {event.message}")
        if line:
            done = len(card.played)
            line.update(done / episodes, done, f"episode {done}/{episodes}")
