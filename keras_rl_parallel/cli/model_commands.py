"""The commands that take a saved model: `krp evaluate`, `krp play` and `krp export`."""

import argparse
import dataclasses
import os
from pathlib import Path
from typing import Any

from keras_rl_parallel.agents.evaluation import evaluate
from keras_rl_parallel.agents.loading import load
from keras_rl_parallel.agents.play import PlayOptions, check_video_path
from keras_rl_parallel.cli.flags import ENV_HELP, add_env_kwargs_flag, add_flags, given_flags
from keras_rl_parallel.common.settings import as_path
from keras_rl_parallel.common.text import printable
from keras_rl_parallel.io.best_models import BestFiles
from keras_rl_parallel.io.run_folder import RunFolder
from keras_rl_parallel.training.options import EvaluateOptions


def add_evaluate(commands: Any) -> None:
    about = "Score a saved model, a controller or a random policy on fresh episodes."
    parser = _add(
        commands, "evaluate", about, _evaluate, others=" Also random, or file.py:function."
    )
    add_env_kwargs_flag(parser)
    parser.add_argument("--env", required=True, metavar="ENV", help=ENV_HELP)
    add_flags(parser, "the evaluation", dataclasses.fields(EvaluateOptions))


def add_play(commands: Any) -> None:
    parser = _add(commands, "play", "Record a video of a saved model, with no display.", _play)
    parser.add_argument("--env", required=True, metavar="ENV", help=ENV_HELP)
    add_env_kwargs_flag(parser)
    help = "A .gif or .mp4 file. Default: play.gif."
    parser.add_argument("--output", default="play.gif", metavar="FILE", help=help)
    add_flags(parser, "the episodes", dataclasses.fields(PlayOptions))


def add_export(commands: Any) -> None:
    about = "Write a saved model for another runtime."
    parser = _add(commands, "export", about, _export, "OUTPUT")
    help = "A .tflite file for LiteRT, an .onnx file, or a folder for a SavedModel."
    parser.add_argument("output", metavar="OUTPUT", help=help)


def _add(
    commands: Any,
    name: str,
    about: str,
    run: Any,
    usage: str = "--env ENV [options]",
    others: str = "",
) -> argparse.ArgumentParser:
    usage = f"krp {name} MODEL {usage}"
    parser = commands.add_parser(name, help=about, description=about, usage=usage)
    help = "A .keras or .h5 file, or a run folder for its best." + others
    parser.add_argument("model", metavar="MODEL", help=help)
    parser.set_defaults(run=run, parser=parser)
    return parser


def _model_file(arguments: argparse.Namespace) -> Path:
    folder = RunFolder.at(arguments.model)
    return BestFiles(folder).find_best() if folder.path.is_dir() else arguments.model


def _evaluate(arguments: argparse.Namespace) -> None:
    options = EvaluateOptions(**given_flags(arguments, EvaluateOptions))
    env_kwargs = arguments.env_kwargs
    result = evaluate(arguments.model, arguments.env, env_kwargs=env_kwargs, **options.as_dict())
    if not options.verbose:
        print(result.mean)


def _play(arguments: argparse.Namespace) -> None:
    options = PlayOptions(**given_flags(arguments, PlayOptions))
    check_video_path(as_path(arguments.output))
    # Gymnasium's envs start all of pygame, which complains where there is no screen or sound card.
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(name, "dummy")
    agent = load(_model_file(arguments), arguments.env, env_kwargs=arguments.env_kwargs)
    video = agent.play(arguments.output, **options.as_dict())
    for number, (total, steps) in enumerate(zip(video.returns, video.lengths, strict=True), 1):
        print(f"Episode {number}: return {total:.6g} in {steps:,} steps")
    print(f"Wrote {printable(video.path)}")


def _export(arguments: argparse.Namespace) -> None:
    load(_model_file(arguments)).export(arguments.output)
    print(f"Wrote {printable(arguments.output)}")
