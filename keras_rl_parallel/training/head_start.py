"""Lets actors begin the warm-up while TensorFlow loads, as that needs no model."""

import numpy as np

from keras_rl_parallel.actors.exploration import at_random
from keras_rl_parallel.actors.messages import Order
from keras_rl_parallel.actors.policy import BlankProgram, Policy
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.learner.runtime import is_loaded
from keras_rl_parallel.training.options import FitOptions, given_or
from keras_rl_parallel.training.state import Trainee


def give_head_start(trainee: Trainee, options: FitOptions, pool: ActorPool) -> list[Order]:
    """Return the orders. Their reports wait in the pool until the run begins.

    How far they get depends on a clock, and nothing can end them at a count of episodes.
    """
    is_fresh = not (is_loaded() or trainee.state.history.steps or trainee.host or pool.is_local)
    if not is_fresh or options.is_sync or options.episodes or options.cluster or not options.steps:
        return []
    actions = trainee.env.spaces.action
    limits = (
        options.steps,
        given_or(options.eval_every, options.steps),
        trainee.limiter.warmup_steps,
    )
    room = trainee.replay.storage.capacity // 2
    steps = min(*limits, room, trainee.random_steps(options.steps)) // len(pool)
    blank = Policy(BlankProgram(actions.size), np.zeros(0))
    orders = [
        Order(-1 - actor, steps, blank, at_random(actions), is_head_start=True)
        for actor in range(len(pool) if steps else 0)
    ]
    for actor, order in enumerate(orders):
        pool.send(actor, order)
    return orders
