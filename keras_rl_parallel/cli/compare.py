"""`krp compare`."""

import argparse
from typing import Any

from keras_rl_parallel.cli.flags import ENV_HELP, add_env_kwargs_flag, parse_value
from keras_rl_parallel.common.console import say
from keras_rl_parallel.common.settings import as_path
from keras_rl_parallel.common.text import printable
from keras_rl_parallel.comparison.comparison import check_output, compare


def add_compare(commands: Any) -> None:
    about = "Set several runs side by side, in a table and a plot."
    parser = commands.add_parser(
        "compare", help=about, description=about, usage="krp compare DIR... [options]"
    )
    parser.add_argument("run_dirs", nargs="+", metavar="DIR", help="The runs' folders.")
    parser.add_argument("--env", metavar="ENV", help=f"Score each best model on it. {ENV_HELP}")
    add_env_kwargs_flag(parser)
    help = "Episodes for each, with --env. Default: 30."
    parser.add_argument("--episodes", type=parse_value, default=30, metavar="X", help=help)
    help = "An .html page, or a picture such as a .png. Default: comparison.html."
    parser.add_argument("--output", default="comparison.html", metavar="FILE", help=help)
    parser.set_defaults(run=_compare, parser=parser)


def _compare(arguments: argparse.Namespace) -> None:
    check_output(as_path(arguments.output))
    given = {name: getattr(arguments, name) for name in ("env", "env_kwargs", "episodes")}
    comparison = compare(arguments.run_dirs, **given)
    say(repr(comparison))
    comparison.save(arguments.output)
    say(f"Wrote {printable(arguments.output)}")
