"""`krp.run_parallel`, and `krp.restore_best` for what it saves."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
import os
import warnings
from collections.abc import Callable, Collection, Iterable
from types import FunctionType
from typing import Any, Literal, TypeVar

import numpy as np

from keras_rl_parallel.common.errors import EnvError, RunError
from keras_rl_parallel.common.internals import outside_any_scope
from keras_rl_parallel.common.settings import FLAG, as_path, given_or, whole
from keras_rl_parallel.common.user_code import is_users_module
from keras_rl_parallel.envs.object_graph import module_of
from keras_rl_parallel.envs.source import EnvSource
from keras_rl_parallel.handwritten.acceleration import accelerate
from keras_rl_parallel.handwritten.agent_program import AgentProgram
from keras_rl_parallel.handwritten.code_reach import function_in, reach_of, variables_set_by
from keras_rl_parallel.handwritten.counted_env import train_on_counted_env
from keras_rl_parallel.handwritten.link import NEVER_STEPS
from keras_rl_parallel.handwritten.loop_variables import decayed_variables, held_by, run_sharing
from keras_rl_parallel.handwritten.parts import Place, attributes, is_kind, is_open, part_at
from keras_rl_parallel.handwritten.program import checked_fit_arguments, options_in
from keras_rl_parallel.handwritten.run import AgentLearner, AgentRun
from keras_rl_parallel.io import model_file
from keras_rl_parallel.io.best_models import BestFiles
from keras_rl_parallel.io.run_folder import RunFolder
from keras_rl_parallel.training.fit import Fit
from keras_rl_parallel.training.results import History

Holder = TypeVar("Holder")


def run_parallel(
    train: Callable[[Any, Any], object],
    agent: Any,
    env: Any,
    *,
    learner_methods: Iterable[str],
    whole_episodes: bool | Literal["auto"] = "auto",
    seed: int | None = None,
    **fit_arguments: Any,
) -> History:
    """Run your own training loop in every actor, while your agent learns in this process.

    Args:
        train: Your loop. Each actor calls `train(agent, env)` with a copy of the agent, whose
            models run with the latest weights, and with an env of its own.
        agent: Any object that holds Keras models. It is accelerated, and holds the result.
        env: In any form that `krp.D3QN` takes. It keeps its own API.
        learner_methods: The names of the methods that store or learn, such as "remember" or
            "memory.add". An actor's calls of them run on the real agent, in order.
        whole_episodes: Whether an episode's calls arrive together, once it has ended. Auto is
            True unless those methods only add whole transitions to a replay, and sample from it.
        seed: Seeds the envs and the actors' random generators.
        **fit_arguments: Those of `fit`, apart from `envs_per_actor` and the ones for evaluation.
            Give a budget of `steps` or `episodes`, which is over all actors.
    """
    arguments = checked_fit_arguments(fit_arguments, "`run_parallel`")
    options, source = options_in(arguments), EnvSource.of(env)
    whole_episodes = FLAG.or_("auto").check("whole_episodes", whole_episodes)
    seed = given_or(whole(0).or_(None).check("seed", seed), int(np.random.randint(2**31 - 1)))
    _check_loop(train, agent)
    methods = _places_of(learner_methods, agent)
    run = AgentRun(accelerate(agent), source, seed)
    classes = {
        type(agent),
        *(
            type(value)
            for _, value in attributes(agent)
            if is_open(value) or is_users_module(module_of(type(value)))
        ),
    }
    reach = reach_of([part_at(agent, place) for place in methods], classes)
    reach = reach._replace(names=reach.names.union(*(place[:-1] for place in methods)))
    whole_reach = reach_of([train, *reach.functions], classes)
    acting = [each for each in whole_reach.functions if each not in reach.functions]
    rates = decayed_variables(acting)
    _warn_of_own_epsilon(acting, rates)
    known = [*whole_reach.globals.values(), *(value for _, value in attributes(agent))]
    known += [value for kind in classes for value in vars(kind).values()]
    users = [it for it in known if isinstance(it, type) and is_users_module(module_of(it))]
    loop = functools.partial(run_sharing, rates, functools.partial(train_on_counted_env, train))
    with outside_any_scope(), held_by(agent, rates):
        run.actor_program = AgentProgram(run, loop, agent, methods, reach, users, whole_episodes)
        Fit(run, options, None, arguments.get("callbacks"), _AgentInTraining(agent, run)).run()
    history = run.history
    if not history.steps and history.stop_reason == "returned":
        raise EnvError(NEVER_STEPS)
    if not history.updates:
        warnings.warn(
            f"Nothing was learned: {history.steps:,} steps changed no weight. Train for longer, "
            "or check that `learner_methods` names every method that stores or learns.",
            stacklevel=2,
        )
    return history


def restore_best(agent: Holder, path: str | os.PathLike[str]) -> Holder:
    """Give all models of a hand-written agent their weights from a best model. Returns the agent.

    Args:
        agent: Made as the one that `run_parallel` trained.
        path: The run's folder, or one of its model files.
    """
    file = as_path(path)
    file = BestFiles(RunFolder.at(file)).find_best() if file.is_dir() else file
    stored = (metadata := model_file.read_metadata(file) or {}).get("parts")
    if stored is None or (weights := model_file.read_flat_weights(file)) is None:
        raise RunError(f"{file} is not from `run_parallel`. Open it with `krp.load`.")
    learner = AgentLearner(agent)
    learner.names = [name for name in stored if name in learner.parts]
    for name in learner.names:
        if metadata["builds"][name] and not learner.parts[name].built:
            learner.parts[name].build_from_config(metadata["builds"][name])
    if (ours := learner.shapes(math.inf)) != stored:
        raise RunError(
            f"{file} has weights of the shapes {stored}, but this agent has {ours}. Make the agent "
            "as before."
        )
    learner.load_weights(weights)
    return agent


class _AgentInTraining:
    """A callback's `self.agent`: the user's own, with what callbacks expect of one of ours."""

    _agent: Any
    _run: AgentRun

    def __init__(self, agent: Any, run: AgentRun) -> None:
        vars(self).update(_agent=agent, _run=run, stop_training=False)

    @property
    def history(self) -> History:
        return self._run.history

    def __getattr__(self, name: str) -> Any:
        if name in ("model", "save") and not hasattr(self._agent, name):
            return self._run.model if name == "model" else self._run.model.save
        return getattr(self._agent, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "stop_training":
            vars(self)[name] = value
        else:
            setattr(self._agent, name, value)


def _check_loop(train: Any, agent: Any) -> None:
    try:
        inspect.signature(train).bind(agent, None)
    except (TypeError, ValueError):
        raise TypeError(
            "Expected `train` to be a function of the agent and the env, such as `train(agent, "
            f"env)` or `lambda agent, env: agent.run()`. Received: {train!r:.200}"
        ) from None
    if is_kind(agent, "Layer") or not hasattr(agent, "__dict__"):
        raise TypeError(
            "Expected `agent` to be an object that holds its models in attributes and has methods "
            f"that learn. Received a {type(agent).__name__}."
        )


def _places_of(names: Iterable[str], agent: Any) -> list[Place]:
    places = [
        tuple(str(name).split(".")) for name in ([names] if isinstance(names, str) else names)
    ]
    if not places:
        raise ValueError(
            'Name the methods that store and learn, as in `learner_methods=["remember", "replay"]`.'
        )
    for place in places:
        owner = agent
        for depth, name in enumerate(place, 1):
            members = [each for each in dir(owner) if not each.startswith("__")]
            if not hasattr(owner, name) or (
                depth == len(place) and not callable(getattr(owner, name))
            ):
                methods = [
                    m for m in members if function_in(inspect.getattr_static(owner, m, None))
                ]
                close = [m for m in difflib.get_close_matches(name, members) if m != name]
                guess = f"Did you mean `{close[0]}`?" if close else f"It has: {', '.join(methods)}."
                raise ValueError(
                    f"`learner_methods` names `{'.'.join(place)}`, but {type(owner).__name__} has "
                    f"no method `{name}`. {guess}"
                )
            owner = getattr(owner, name)
    return places


def _warn_of_own_epsilon(acting: Iterable[FunctionType], shared: Collection[str]) -> None:
    """Of one that the loop computes anew each time, as from the number of its episode."""
    assigned = {name for each in acting for name in variables_set_by(each.__code__)}
    for name in sorted(name for name in assigned - {*shared} if name.lower() in ("epsilon", "eps")):
        warnings.warn(
            f"Your loop sets `{name}` itself. If that is from its count of episodes or steps, each "
            "actor counts its own. Count in an attribute such as `agent.episode`, which all share.",
            stacklevel=3,
        )
