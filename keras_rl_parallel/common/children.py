"""Starts this package's own processes."""

import json
import sys
from pathlib import Path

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


def python_command(module: str, function: str) -> list[str]:
    """Calls a function of this package, with this process's import path."""
    paths = json.dumps([str(Path(path).absolute()) for path in sys.path])
    return [sys.executable, "-P", "-u", "-c", _BOOTSTRAP.format(module, function), paths]
