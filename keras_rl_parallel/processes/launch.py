"""How one of this package's own processes is started."""

import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from keras_rl_parallel.processes.family import MARKER

# A fresh interpreter: fork hangs once TensorFlow has started, and multiprocessing's spawn would
# run the user's script again.
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from keras_rl_parallel.{} import {} as main; main()"
)
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)


@dataclasses.dataclass(frozen=True)
class Launch:
    """It runs the `main` of a module of this package, on any machine."""

    module: str
    marker_variable: str = MARKER  # By which its descendants are found.
    defaults: dict[str, str] = dataclasses.field(default_factory=dict)  # For its environment.
    overrides: dict[str, str] = dataclasses.field(default_factory=dict)
    import_path: tuple[str, ...] = ()  # Searched before its parent's.
    folder: str | None = None


def python_command(module: str, function: str, first_paths: Sequence[str] = ()) -> list[str]:
    """Calls a function of this package, with this process's import path."""
    paths = json.dumps([str(Path(path).absolute()) for path in [*first_paths, *sys.path]])
    return [sys.executable, "-P", "-u", "-c", _BOOTSTRAP.format(module, function), paths]
