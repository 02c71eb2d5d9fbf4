"""`krp sweep`."""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any

from keras_rl_parallel.cli.flags import (
    add_agent_flags,
    add_env_kwargs_flag,
    add_flags,
    flag_of,
    given_flags,
    given_settings,
    parse_value,
)
from keras_rl_parallel.cli.sweep_file import sweep_arguments
from keras_rl_parallel.cli.toml_file import TomlFile
from keras_rl_parallel.common.settings import whole
from keras_rl_parallel.sweeps.options import SweepOptions
from keras_rl_parallel.sweeps.sweep import sweep


def add_sweep(commands: Any) -> None:
    parser = commands.add_parser(
        "sweep",
        help="Train and rank the candidates that a TOML file describes.",
        description="Train and rank many candidates. A flag overrides the file. The agents' "
        "settings are for --refine alone.",
        usage="krp sweep FILE [options]",
    )
    parser.add_argument("file", metavar="FILE", help="A TOML file; docs/sweeps.md has one.")
    add_flags(parser, "the sweep", dataclasses.fields(SweepOptions))
    add_env_kwargs_flag(parser)
    group = parser.add_argument_group("refinement")
    group.add_argument(
        "--refine", type=parse_value, metavar="STEPS", help="Then train the winners on so far."
    )
    group.add_argument(
        "--top", type=parse_value, metavar="K", help="Winners of each env to refine. Default: 1."
    )
    add_agent_flags(parser, chooses_algorithm=False)
    parser.set_defaults(run=_sweep, parser=parser)


def _sweep(arguments: argparse.Namespace) -> None:
    settings, top = given_settings(arguments), arguments.top
    steps = whole(1).or_(None).check("refine", arguments.refine)
    if steps is None and (settings or top is not None):
        raise ValueError(
            f"{flag_of(next(iter(settings), 'top'))} is for --refine. The sweep's own settings "
            "go in its file."
        )
    top = whole(1).check("top", 1 if top is None else top)
    file = TomlFile(Path(arguments.file).expanduser())
    sys.path.append(str(file.path.absolute().parent))
    try:
        given = sweep_arguments(file) | given_flags(arguments, SweepOptions)
        given["env_kwargs"] = given.get("env_kwargs", {}) | (arguments.env_kwargs or {})
        result = sweep(**given)
    except (ValueError, TypeError) as error:
        if place := getattr(error, "place", None):
            error.args = (f"{file.where(place)}: {error}",)
        raise
    if steps and result.stop_reason == "finished":
        result.refine(steps, top, **settings)
