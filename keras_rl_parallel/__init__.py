"""Fast, parallel reinforcement learning for Keras 3 and TensorFlow.

The names here, in `callbacks` and in `compat` are public; every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from keras_rl_parallel.common.errors import DivergenceError, EnvError, RunError
from keras_rl_parallel.common.version import VERSION as __version__

if TYPE_CHECKING:
    from keras_rl_parallel import callbacks
    from keras_rl_parallel.agents.d3qn import D3QN, D3QNConfig
    from keras_rl_parallel.agents.ddpg import DDPG, DDPGConfig
    from keras_rl_parallel.agents.loading import load
    from keras_rl_parallel.agents.play import Video
    from keras_rl_parallel.agents.sac import SAC, SACConfig
    from keras_rl_parallel.agents.td3 import TD3, TD3Config
    from keras_rl_parallel.sweeps.result import SweepResult
    from keras_rl_parallel.sweeps.start import sweep
    from keras_rl_parallel.training.results import Evaluation, History

__all__ = [
    "D3QN",
    "DDPG",
    "SAC",
    "TD3",
    "D3QNConfig",
    "DDPGConfig",
    "DivergenceError",
    "EnvError",
    "Evaluation",
    "History",
    "RunError",
    "SACConfig",
    "SweepResult",
    "TD3Config",
    "Video",
    "__version__",
    "callbacks",
    "load",
    "sweep",
]

# Imported on first use: every actor imports this package, and needs none of them.
_HOMES = {
    "D3QN": "agents.d3qn",
    "D3QNConfig": "agents.d3qn",
    "DDPG": "agents.ddpg",
    "DDPGConfig": "agents.ddpg",
    "SAC": "agents.sac",
    "SACConfig": "agents.sac",
    "TD3": "agents.td3",
    "TD3Config": "agents.td3",
    "Evaluation": "training.results",
    "History": "training.results",
    "Video": "agents.play",
    "load": "agents.loading",
    "SweepResult": "sweeps.result",
    "sweep": "sweeps.start",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "callbacks":
            return importlib.import_module(f"{__name__}.callbacks")
        if name in _HOMES:
            return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
