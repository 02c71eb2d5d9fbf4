"""`Agent.evaluate`: a pool of its own, in which each actor takes the next episode when free."""

import contextlib
import secrets
import sys

from keras_rl_parallel.actors.exploration import EpsilonGreedy
from keras_rl_parallel.actors.messages import (
    EvaluatedEpisode,
    EvaluationJob,
    Order,
    Report,
    Setup,
)
from keras_rl_parallel.actors.policy import Policy
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.common.machine import usable_cores
from keras_rl_parallel.common.screen import ProgressLine
from keras_rl_parallel.envs.source import InspectedEnv
from keras_rl_parallel.training.evaluations import FIRST_SEED, LONGEST_EPISODE, gather, warn_of_cap
from keras_rl_parallel.training.options import EvaluateOptions, given_or
from keras_rl_parallel.training.results import Evaluation

_WAIT_SECONDS = 0.5


def evaluate(
    env: InspectedEnv, policy: Policy, exploration: EpsilonGreedy, options: EvaluateOptions
) -> Evaluation:
    # Fresh seeds lie below those that a run ranks its models on.
    first = secrets.randbelow(FIRST_SEED // 2) if options.seed is None else options.seed
    seeds = iter(range(first, first + options.episodes))
    cap = options.max_episode_steps or env.limit or LONGEST_EPISODE
    setup = Setup(env.source, env.spaces, max_episode_steps=options.max_episode_steps)
    pool = ActorPool(setup, local=options.actors == 0)
    line = ProgressLine(bar=options.verbose == 1 and sys.stdout.isatty(), unit="episodes")

    def order_next(actor: int) -> None:
        if (seed := next(seeds, None)) is not None:
            job = EvaluationJob(0, policy, exploration, (seed,), cap)
            pool.send(actor, Order(seed, evaluations=(job,), finish_evaluations=True))

    played: list[EvaluatedEpisode] = []
    with contextlib.closing(pool), contextlib.closing(line):
        pool.staff(min(given_or(options.actors, usable_cores()), options.episodes), 1, 0, None)
        for actor in range(len(pool)):
            order_next(actor)
        while len(played) < options.episodes:
            report = pool.receive(_WAIT_SECONDS)
            if isinstance(report, Report) and report.evaluated:
                played += report.evaluated
                order_next(report.actor)
            if options.verbose:
                done = len(played)
                line.update(done / options.episodes, done, f"episode {done}/{options.episodes}")
    result = gather(played)
    if result.capped:
        warn_of_cap(result)
    if options.verbose:
        line.say(
            f"Mean return {result.mean:.2f} +/- {result.ci95:.2f} (95%), std {result.std:.2f}, "
            f"over {options.episodes} episodes"
        )
    return result
