"""`krp train`: a thin layer over the Python API."""

import argparse
import dataclasses
from typing import Any

from keras_rl_parallel.algorithms.config import from_json
from keras_rl_parallel.callbacks import BestModels, StopOn
from keras_rl_parallel.cli.flags import (
    ENV_HELP,
    Listing,
    Pairs,
    add_agent_flags,
    add_env_kwargs_flag,
    add_flags,
    chosen_agent_class,
    given_flags,
    given_settings,
    parse_value,
)
from keras_rl_parallel.envs.source import EnvSource
from keras_rl_parallel.io.run_folder import MODEL_FORMATS, RunFolder
from keras_rl_parallel.training.options import FitOptions

_DEFAULT_STEPS = 100_000
_BUDGETS = ("steps", "episodes", "seconds")


def add_train(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="Train an agent.",
        description=f"Train an agent, for {_DEFAULT_STEPS:,} steps unless a budget is given.",
        usage="krp train ENV [options]",
    )
    parser.add_argument("env", metavar="ENV", help=ENV_HELP)
    parser.add_argument(
        "--devices",
        nargs="+",
        action=Listing,
        metavar="D",
        help="Where the learner runs: cpu, all, or GPUs' numbers. Default: auto, the fastest.",
    )
    parser.add_argument("--seed", type=parse_value, metavar="X", help="Default: a random one.")
    parser.add_argument("--eval-env", metavar="ENV", help="What evaluation runs on, if not ENV.")
    parser.add_argument(
        "--format", choices=MODEL_FORMATS, help="The best models' format. Default: keras."
    )
    add_env_kwargs_flag(parser)
    parser.add_argument(
        "--demonstrations",
        metavar="SOURCE",
        help="A controller as file.py:function, an .npz file, a Minari dataset or a run folder.",
    )
    parser.add_argument(
        "--stop-on",
        nargs="+",
        action=Pairs,
        metavar="NAME=X",
        help="End the run at any of these, such as average_return=475 or evaluation=200. Add "
        "window=20 to average over more than five episodes.",
    )
    add_flags(parser, "the run", dataclasses.fields(FitOptions))
    add_agent_flags(parser)
    parser.set_defaults(run=_train, parser=parser)


def _train(arguments: argparse.Namespace) -> None:
    given, settings = given_flags(arguments, FitOptions), given_settings(arguments)
    name = arguments.algorithm
    format, env_kwargs = arguments.format, arguments.env_kwargs or {}
    goals = dict(arguments.stop_on or {})
    window = {"window": goals.pop("window")} if "window" in goals else {}
    if window and not goals:
        raise ValueError("`--stop-on` has only a window. Add a goal, such as average_return=475.")
    stops = [StopOn(criterion, value, **window) for criterion, value in goals.items()]
    if given.get("resume") and given.get("run_dir"):
        # Flags that are left out keep the run's own values.
        folder = RunFolder.at(given["run_dir"])
        stored = folder.read_config()
        earlier = dict(stored.get("fit", {}))
        if given.keys() & _BUDGETS:
            earlier |= dict.fromkeys(_BUDGETS)
        if stored.get("env") == arguments.env.strip():
            env_kwargs = stored.get("env_kwargs", {}) | env_kwargs
        given = earlier | given
        if "algorithm" in stored and name in (None, its_name := str(stored["algorithm"]).lower()):
            name, settings = its_name, from_json(stored.get("settings", {}), None) | settings
        format = format or ("h5" if folder.best("h5").exists() else None)
    if all(given.get(name) is None for name in _BUDGETS):
        given["steps"] = _DEFAULT_STEPS
    options = FitOptions(**given)
    env = EnvSource.of(arguments.env).with_kwargs(env_kwargs).inspect()
    algorithm = chosen_agent_class(name, env.spaces)
    agent = algorithm(env, devices=arguments.devices or "auto", seed=arguments.seed, **settings)
    best = [BestModels(options.keep_best, format or "keras")] if options.keep_best else []
    others = {name: getattr(arguments, name) for name in ("eval_env", "demonstrations")}
    agent.fit(**given, **others, callbacks=[*best, *stops])
