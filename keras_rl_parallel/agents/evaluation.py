"""`krp.evaluate`: one way to score an agent, a saved model, a controller or chance."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from keras_rl_parallel.actors.controller import ControllerProgram, controller_parts, names_code
from keras_rl_parallel.actors.policies import random_policy
from keras_rl_parallel.actors.programs import blank_model
from keras_rl_parallel.agents.agent import Agent, Auto
from keras_rl_parallel.agents.loading import load
from keras_rl_parallel.common.settings import as_path
from keras_rl_parallel.envs.source import EnvSource
from keras_rl_parallel.io.best_models import BestFiles
from keras_rl_parallel.io.run_folder import RunFolder
from keras_rl_parallel.training.evaluate import evaluate_policy
from keras_rl_parallel.training.options import EvaluateOptions
from keras_rl_parallel.training.results import Evaluation


def evaluate(
    policy: Any,
    env: Any,
    episodes: int = 10,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    actors: int | Auto = "auto",
    seed: int | None = None,
    deterministic: bool = True,
    max_episode_steps: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    step_timeout: float | Auto = "auto",
    verbose: int = 1,
) -> Evaluation:
    """Play episodes with any policy. Pass the same `seed` to compare several on the same episodes.

    Returns an `Evaluation`. The arguments after `env_kwargs` are those of `agent.evaluate`.

    Args:
        policy: A function from an observation to an action, "file.py:function", "random", an agent,
            a saved model, or a run folder for its best model. A method `reset` of the function is
            called before each episode, and a parameter `action_mask` gets the env's mask.
        env: In any form that an agent takes.
        episodes: How many.
        env_kwargs: Arguments with which each copy of the env is made.
    """
    given = locals()
    options = EvaluateOptions(**{name: given[name] for name in EvaluateOptions.names()})
    source = EnvSource.of(env).with_kwargs(env_kwargs)
    if isinstance(policy, Agent):
        return policy.evaluate(env=source, **options.as_dict())
    if isinstance(policy, str) and policy == "random":
        inspected = source.inspect()
        actions = inspected.spaces.action
        return evaluate_policy(
            blank_model(actions.size), random_policy(actions), inspected, options
        )
    if isinstance(policy, str | os.PathLike) and not names_code(policy):
        path = as_path(policy)
        file = BestFiles(RunFolder.at(path)).find_best() if path.is_dir() else path
        return load(file, source).evaluate(**options.as_dict())
    inspected = source.inspect()
    model, acting = controller_parts(policy, inspected.spaces)
    assert isinstance(model.program, ControllerProgram)
    if not model.program.is_portable:
        options = dataclasses.replace(options, actors=0)
    # A machine that has a controller may not take random actions, so no check uses them.
    if options.actors == "auto" and inspected.may_share_simulator:
        options = dataclasses.replace(options, actors=1)
    return evaluate_policy(model, acting, inspected, options)
