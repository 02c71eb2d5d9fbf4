"""`krp train`: a thin layer over the Python API."""

import argparse
import collections
import copy
import dataclasses
from typing import Any

from keras_rl_parallel.agents.algorithms import ALGORITHMS, default_algorithm
from keras_rl_parallel.agents.config import from_json
from keras_rl_parallel.callbacks import BestModels
from keras_rl_parallel.cli.flags import Listing, add_flags, given_flags, parse_value
from keras_rl_parallel.envs.source import EnvSource
from keras_rl_parallel.learner.devices import strategy_on
from keras_rl_parallel.storage.run_folder import MODEL_FORMATS, RunFolder
from keras_rl_parallel.training.options import FitOptions

_DEFAULT_STEPS = 100_000
ENV_HELP = "A Gymnasium id, module:Id-v0, or file.py:ClassOrFunction."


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
        help="Where the learner runs: cpu, or GPUs' numbers. Default: all GPUs, else the CPU.",
    )
    parser.add_argument("--seed", type=parse_value, metavar="X", help="Default: a random one.")
    parser.add_argument("--eval-env", metavar="ENV", help="What evaluation runs on, if not ENV.")
    parser.add_argument(
        "--format", choices=MODEL_FORMATS, help="The best models' format. Default: keras."
    )
    add_flags(parser, "the run", dataclasses.fields(FitOptions))
    add_agent_flags(parser)
    parser.set_defaults(run=_train, parser=parser)


def add_agent_flags(parser: argparse.ArgumentParser, *, chooses_algorithm: bool = True) -> None:
    """Each setting once, in a group for the algorithms that have it."""
    help = "Default: d3qn for discrete actions, sac for continuous ones."
    if chooses_algorithm:
        parser.add_argument("--algorithm", type=str.lower, choices=ALGORITHMS, help=help)
    owners: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for name, algorithm in ALGORITHMS.items():
        for field in dataclasses.fields(algorithm._config_type):
            owners[field.name][name] = field
    groups = collections.defaultdict(list)
    for fields in owners.values():
        shown, last = copy.copy(next(iter(fields.values()))), [*fields.values()][-1]
        if shown.default != last.default:
            shown.default = f"{shown.default} for d3qn, else {last.default}"
        groups[", ".join(fields)].append(shown)
    for names, group in groups.items():
        add_flags(parser, f"settings of {names}", group)


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    configs = [algorithm._config_type for algorithm in ALGORITHMS.values()]
    settings: dict[str, Any] = {}
    for config in configs:
        settings |= given_flags(arguments, config)
        config(**given_flags(arguments, config))  # A bad value is refused before the env is made.
    return settings


def _train(arguments: argparse.Namespace) -> None:
    given, settings = given_flags(arguments, FitOptions), given_settings(arguments)
    name = arguments.algorithm
    format = arguments.format
    if given.get("resume") and given.get("run_dir"):
        # Flags that are left out keep the run's own values.
        folder = RunFolder.at(given["run_dir"])
        stored = folder.read_config()
        earlier = dict(stored.get("fit", {}))
        if "steps" in given or "episodes" in given:
            earlier |= {"steps": None, "episodes": None}
        given = earlier | given
        if (its_name := str(stored.get("algorithm")).lower()) in ALGORITHMS and name in (
            None,
            its_name,
        ):
            name, settings = its_name, from_json(stored.get("settings", {}), None) | settings
        format = format or ("h5" if folder.best("h5").exists() else None)
    if given.get("episodes") is None and given.get("steps") is None:
        given["steps"] = _DEFAULT_STEPS
    options = FitOptions(**given)
    env = EnvSource.of(arguments.env).inspect()
    algorithm = ALGORITHMS[name or default_algorithm(env.spaces)]
    strategy = strategy_on(arguments.devices) if arguments.devices else None
    agent = algorithm(env, strategy=strategy, seed=arguments.seed, **settings)
    best = [BestModels(options.keep_best, format or "keras")] if options.keep_best else []
    agent.fit(**given, eval_env=arguments.eval_env, callbacks=best)
