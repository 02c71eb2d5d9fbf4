"""The entry point of `krp`: it runs a command, and turns errors into messages and exit codes.

`krp` is also `python -m keras_rl_parallel`. Beside those below, a command takes the arguments of
its method or function, and `train` and `doctor` the settings, with hyphens: `--hidden 64 64`,
`--no-dueling`, `--eval-every none`. `evaluate --verbose 0` prints only the mean.

The exit code is 2 for a bad argument, 1 for a failed run and 130 after Ctrl-C. Set
`KRP_TRACEBACK=1` for the full traceback.
"""

import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_rl_parallel.cli.compare import add_compare
from keras_rl_parallel.cli.doctor import add_doctor
from keras_rl_parallel.cli.flags import Parser, add_import_flag, import_code
from keras_rl_parallel.cli.model_commands import add_evaluate, add_export, add_play
from keras_rl_parallel.cli.status import add_status_and_stop
from keras_rl_parallel.cli.sweep import add_sweep
from keras_rl_parallel.cli.train import add_train
from keras_rl_parallel.common.console import ignoring_output_errors
from keras_rl_parallel.common.errors import DivergenceError, EnvError, RunError
from keras_rl_parallel.common.version import VERSION

_EXPLAINED = (
    ValueError,
    TypeError,
    EnvError,
    RunError,
    DivergenceError,
    ConnectionError,
    ImportError,
)


def new_parser() -> Parser:
    parser = Parser(prog="krp", description="Fast, parallel reinforcement learning for Keras.")
    parser.add_argument("--version", action="version", version=f"krp {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    add_train(commands)
    add_evaluate(commands)
    add_play(commands)
    add_export(commands)
    add_compare(commands)
    add_sweep(commands)
    add_status_and_stop(commands)
    add_doctor(commands)
    for name in commands.choices.keys() - {"status", "stop"}:
        add_import_flag(commands.choices[name])
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    # As with `python -m`, "module:Id-v0" may name a module in the working directory.
    sys.path.append(str(Path.cwd()))
    try:
        with warnings.catch_warnings(), ignoring_output_errors():
            warnings.showwarning = _show_warning
            # First, as an algorithm that they register has flags of its own.
            add_import_flag(importer := Parser(prog="krp", add_help=False))
            for origin in importer.parse_known_args(argv)[0].imports or ():
                import_code(origin)
            arguments, unknown = new_parser().parse_known_args(argv)
            if unknown:
                arguments.parser.refuse(unknown)
            arguments.run(arguments)
    except KeyboardInterrupt:
        print("krp: interrupted", file=sys.stderr)
        return 130
    except _EXPLAINED as error:
        if os.environ.get("KRP_TRACEBACK"):
            raise
        print(f"krp: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError | TypeError) else 1
    return 0


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"krp: warning: {message}", file=sys.stderr)
