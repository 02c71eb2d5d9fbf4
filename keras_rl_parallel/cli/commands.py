"""`krp train` and `krp evaluate`: thin layers over the Python API."""

import argparse
from typing import Any

from keras_rl_parallel.agents.config import from_json
from keras_rl_parallel.agents.loading import ALGORITHMS, load
from keras_rl_parallel.callbacks import BestModels
from keras_rl_parallel.cli.flags import add_flags, given_flags, parse_value
from keras_rl_parallel.storage.run_folder import MODEL_FORMATS, RunFolder
from keras_rl_parallel.training.options import EvaluateOptions, FitOptions

_DEFAULT_STEPS = 100_000
_ENV_HELP = "A Gymnasium id, module:Id-v0, or file.py:ClassOrFunction."


def add_train(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="Train an agent.",
        description=f"Train an agent, for {_DEFAULT_STEPS:,} steps unless a budget is given.",
        usage="krp train ENV [options]",
    )
    parser.add_argument("env", metavar="ENV", help=_ENV_HELP)
    parser.add_argument("--algorithm", type=str.lower, choices=ALGORITHMS, default="d3qn")
    parser.add_argument("--seed", type=parse_value, metavar="X", help="Default: a random one.")
    parser.add_argument("--eval-env", metavar="ENV", help="What evaluation runs on, if not ENV.")
    parser.add_argument(
        "--format", choices=MODEL_FORMATS, help="The best models' format. Default: keras."
    )
    add_flags(parser, "the run", FitOptions)
    for name, algorithm in ALGORITHMS.items():
        add_flags(parser, f"{name} settings", algorithm._config_type)
    parser.set_defaults(run=_train, parser=parser)


def add_evaluate(commands: Any) -> None:
    parser = commands.add_parser(
        "evaluate",
        help="Score a saved model.",
        description="Score a saved model on fresh episodes.",
        usage="krp evaluate MODEL --env ENV [options]",
    )
    parser.add_argument(
        "model", metavar="MODEL", help="A .keras or .h5 file, or a run folder for its best."
    )
    parser.add_argument("--env", required=True, metavar="ENV", help=_ENV_HELP)
    add_flags(parser, "the evaluation", EvaluateOptions)
    parser.set_defaults(run=_evaluate, parser=parser)


def _train(arguments: argparse.Namespace) -> None:
    given = given_flags(arguments, FitOptions)
    algorithm = ALGORITHMS[arguments.algorithm]
    settings = given_flags(arguments, algorithm._config_type)
    format = arguments.format
    if given.get("resume") and given.get("run_dir"):
        # Flags that are left out keep the run's own values.
        folder = RunFolder.at(given["run_dir"])
        stored = folder.read_config()
        earlier = dict(stored.get("fit", {}))
        if "steps" in given or "episodes" in given:
            earlier |= {"steps": None, "episodes": None}
        given = earlier | given
        settings = from_json(stored.get("settings", {}), None) | settings
        format = format or ("h5" if folder.best("h5").exists() else None)
    if given.get("episodes") is None and given.get("steps") is None:
        given["steps"] = _DEFAULT_STEPS
    options = FitOptions(**given)
    agent = algorithm(arguments.env, seed=arguments.seed, **settings)
    best = [BestModels(options.keep_best, format or "keras")] if options.keep_best else []
    agent.fit(**given, eval_env=arguments.eval_env, callbacks=best)


def _evaluate(arguments: argparse.Namespace) -> None:
    options = EvaluateOptions(**given_flags(arguments, EvaluateOptions))
    folder = RunFolder.at(arguments.model)
    model = folder.find_best() if folder.path.is_dir() else arguments.model
    result = load(model, arguments.env).evaluate(**options.as_dict())
    if not options.verbose:
        print(result.mean)
