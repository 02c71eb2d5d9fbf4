"""Turns the "auto" of `actors`, `envs_per_actor`, `send_every` and evaluation into numbers."""

import dataclasses
import math

from keras_rl_parallel.common.machine import usable_cores
from keras_rl_parallel.common.settings import given_or
from keras_rl_parallel.learner.cost_model import FORWARD_SECONDS
from keras_rl_parallel.runtime.cluster.launcher import ClusterLauncher
from keras_rl_parallel.runtime.process import Launcher, Resources
from keras_rl_parallel.training.options import Budget, FitOptions

# Below these step times, the forward pass is a large part of a step, and worth batching.
_ENVS_BY_STEP_SECONDS = ((100e-6, 64), (400e-6, 8))
SLOW_STEP_SECONDS = 5e-3
_TURN_SECONDS = 50e-6  # The forward pass, and all else that a turn of an actor's envs costs once.
_ACTOR_SHARE = 0.6  # Of the learner's time for a step, which leaves room for evaluation.
_TURN_SHARE = 0.1  # The same for turns alone, which take a core from a learner that uses all.
_UNNOTICED_SECONDS = 0.4  # If all turns of a run take no longer, more envs would save nothing.
_EPISODES_PER_ENV = 4
_LEAST_STEPS_IN_A_ROUND = 32  # With fewer, advantages would rest mostly on the critic.
_UNKNOWN_EPISODE_LENGTH = 250
CHUNK_SECONDS = 0.05
# A request must last as long as a result takes to the run, and the next request back.
_REMOTE_CHUNK_SECONDS = 0.5
# Actors run ahead of the learner by at most about this share of the budget.
_LEAD_SHARE = 0.015
# An actor that takes less of a core than this mostly waits, and several can share one.
WAITING_SHARE = 0.4
MOST_WAITING_ACTORS = 32
_LEAST_CPUS = 0.1
_RELAY_BYTES = 100_000_000
_SYNC_MAX_ACTORS = 8
_SYNC_MAX_SEND_EVERY = 128


@dataclasses.dataclass(frozen=True)
class Measurements:
    """The measurements that a plan rests on."""

    budget: Budget
    episode_limit: int | None
    step_seconds: float | None  # None in sync mode, which may not consult a clock.
    busy_share: float  # Of a core, for one stepping actor and its children.
    learner_seconds_per_step: float
    steps_per_block: int
    buffer_size: int
    cores: int
    actors_that_fit: int
    is_local: bool
    can_copy: bool
    is_remote: bool = False  # The cores are a cluster's.
    is_bandit: bool = False  # Episodes last a step or two, so each one's return is mostly luck.
    round_steps: float = math.inf  # Of an algorithm that learns in rounds.
    sequence_length: int = 1
    vector_size: int = 0  # An actor then runs one vector env of so many.


@dataclasses.dataclass(frozen=True)
class Plan:
    """The numbers of actors, envs and evaluation episodes that a run goes on with."""

    actors: int  # At least 1: the actor of a local pool counts.
    envs_per_actor: int
    evaluation_envs: int
    send_every: int
    eval_episodes: int
    # With eval_every="auto", training steps for each step that the last evaluation took.
    training_per_evaluation_step: float

    @property
    def slack(self) -> int:
        """Steps that actors may lead by: two requests each, and one for the learner to work on."""
        return max(32, (2 * self.actors + 1) * self.send_every)


def make_plan(options: FitOptions, measured: Measurements) -> Plan:
    if measured.vector_size:
        return _plan_for_vector_env(options, measured)
    room = _envs_that_budget_allows(measured)
    envs = given_or(options.envs_per_actor, _useful_envs(measured)) if measured.can_copy else 1
    actors = 1
    if not measured.is_local:
        room_for_actors = max(1, room // given_or(options.envs_per_actor, 1))
        actors = given_or(options.actors, min(_useful_actors(measured, envs), room_for_actors))
    if options.envs_per_actor == "auto":
        # These only save time on forward passes, so they get twice as many episodes each.
        envs = max(1, min(envs, room // (2 * actors), measured.buffer_size // (4 * actors)))
        envs = max(1, int(min(envs, measured.round_steps / (actors * _steps_in_a_round(measured)))))

    # Evaluation learns nothing, so it gains from batching even where training has no need to.
    is_free = options.envs_per_actor == "auto" and measured.can_copy and room > 1
    batch = max(envs, _batchable_envs(measured)) if is_free else envs
    automatic_episodes, training_per_evaluation_step = _affordable_evaluation(measured, batch)
    episodes = given_or(options.eval_episodes, automatic_episodes)
    return Plan(
        actors=actors,
        envs_per_actor=envs,
        evaluation_envs=0 if batch == 1 else min(batch, math.ceil(episodes / actors)),
        send_every=_send_every(options, measured, actors, envs),
        eval_episodes=episodes,
        training_per_evaluation_step=training_per_evaluation_step,
    )


def _steps_in_a_round(measured: Measurements) -> int:
    """For each env. Episodes of a fixed length all keep step, so a round should span one."""
    episode = min(measured.episode_limit or _UNKNOWN_EPISODE_LENGTH, _UNKNOWN_EPISODE_LENGTH)
    return max(_LEAST_STEPS_IN_A_ROUND, episode, 4 * measured.sequence_length)


def _plan_for_vector_env(options: FitOptions, measured: Measurements) -> Plan:
    """Its own size is the user's choice of how many envs run. Only a fast one is made twice."""
    size = measured.vector_size
    as_single = dataclasses.replace(measured, vector_size=0, can_copy=True)
    actors = given_or(options.actors, 1)
    plan = make_plan(dataclasses.replace(options, actors=actors, envs_per_actor=size), as_single)
    is_fast = _batchable_envs(measured) > 1
    has_second = is_fast and measured.can_copy and options.envs_per_actor == "auto"
    return dataclasses.replace(plan, envs_per_actor=1, evaluation_envs=int(has_second))


def _affordable_evaluation(measured: Measurements, envs: int) -> tuple[int, float]:
    """Episodes in an evaluation, and training steps for each of its steps."""
    if measured.step_seconds is None:
        return 10, 4
    if envs > 1 and _batchable_envs(measured) > 1:
        # Such an actor outruns the learner, and has the time to spare.
        return 200 if measured.is_bandit else 20, 0.5
    return (3, 10) if measured.step_seconds > SLOW_STEP_SECONDS else (10, 4)


def _envs_that_budget_allows(measured: Measurements) -> int:
    budget = measured.budget
    steps = budget.guessed_steps if budget.seconds else budget.steps or math.inf
    by_steps = steps / (measured.episode_limit or _UNKNOWN_EPISODE_LENGTH)
    return max(1, int(min(by_steps, budget.episodes or math.inf) / _EPISODES_PER_ENV))


def _useful_envs(measured: Measurements) -> int:
    """No more than the learner gains by: with few, episodes end sooner, and teach more a step.

    They must keep it busy, and leave it the cores.
    """
    learner_seconds = measured.learner_seconds_per_step
    spare = _ACTOR_SHARE * learner_seconds - (measured.step_seconds or 0)
    affordable = min(spare, _TURN_SHARE * learner_seconds)
    needed = math.ceil(_TURN_SECONDS / affordable) if affordable > 0 else math.inf
    noticeable = math.ceil(measured.budget.guessed_steps * _TURN_SECONDS / _UNNOTICED_SECONDS)
    return int(min(needed, noticeable, _batchable_envs(measured)))


def _batchable_envs(measured: Measurements) -> int:
    if measured.is_local or measured.step_seconds is None:
        return 1
    return next((envs for below, envs in _ENVS_BY_STEP_SECONDS if measured.step_seconds < below), 1)


def _useful_actors(measured: Measurements, envs: int) -> int:
    """Enough to keep the learner busy. More would only wait, holding older weights."""
    if measured.step_seconds is None:
        return max(1, min(measured.cores - 1, _SYNC_MAX_ACTORS))
    actors_per_learner = (
        measured.step_seconds + FORWARD_SECONDS / envs
    ) / measured.learner_seconds_per_step
    # The learner needs a core to itself, unless the other cores' actors cannot keep it busy.
    has_all = measured.is_remote or actors_per_learner > measured.cores - 1
    cores = measured.cores if has_all else measured.cores - 1
    if measured.busy_share < WAITING_SHARE:
        sharing = int(0.8 * measured.cores / max(measured.busy_share, 0.01))
        cores = max(measured.cores, min(sharing, MOST_WAITING_ACTORS))
    return max(1, min(math.ceil(1.5 * actors_per_learner), cores, measured.actors_that_fit))


def _send_every(options: FitOptions, measured: Measurements, actors: int, envs: int) -> int:
    steps = measured.budget.guessed_steps
    seconds = _REMOTE_CHUNK_SECONDS if measured.is_remote else CHUNK_SECONDS
    automatic = min(
        seconds / measured.step_seconds if measured.step_seconds else _SYNC_MAX_SEND_EVERY,
        _LEAD_SHARE * steps / (2 * actors + 2),
        measured.steps_per_block,
        given_or(options.eval_every, steps),
        measured.round_steps / (4 * actors),  # So that few steps are taken with old weights.
    )
    wanted = given_or(options.send_every, int(automatic))
    # Every actor must get a share of the budget, and every env a turn in each request.
    most = min(steps // actors, measured.buffer_size // 2, measured.round_steps / 2)
    turns = max(1, int(min(wanted, most)) // envs)
    return turns * envs


def cores_of(launcher: Launcher) -> int:
    return max(
        1, launcher.room(Resources()) if isinstance(launcher, ClusterLauncher) else usable_cores()
    )


def first_actors(options: FitOptions, launcher: Launcher) -> int:
    """How many actors start before the env is measured.

    Each takes a CPU of a cluster. If there may be too few for that, one goes ahead to find out
    whether the env only waits, and so needs less.
    """
    actors = given_or(options.actors, 1)
    if not isinstance(launcher, ClusterLauncher):
        return actors
    room = launcher.room(Resources())
    if options.is_sync and actors > room:
        raise ValueError(
            f'With mode="sync" every actor must run, but the cluster has room for {room} '
            f"of {actors}. Lower `actors`, or add nodes."
        )
    if options.is_sync or (options.actors != "auto" and actors <= room):
        return actors
    launcher.resources = Resources(_LEAST_CPUS)
    return 1


def actor_resources(busy_share: float, actor_bytes: int) -> Resources:
    """What each actor asks of a cluster."""
    cpus = 1.0
    if busy_share < WAITING_SHARE:
        cpus = max(1, math.ceil(busy_share / 0.8 / _LEAST_CPUS)) * _LEAST_CPUS
    return Resources(round(cpus, 2), 0, actor_bytes + _RELAY_BYTES)
