"""Fast, parallel reinforcement learning for Keras 3 and TensorFlow.

The names here, in `callbacks`, `extend` and `compat` are public; every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from keras_rl_parallel.common.errors import DivergenceError, EnvError, RunError
from keras_rl_parallel.common.version import VERSION as __version__

if TYPE_CHECKING:
    from keras_rl_parallel import callbacks, extend
    from keras_rl_parallel.agents.builtin import D3QN, DDPG, PPO, SAC, TD3
    from keras_rl_parallel.agents.evaluation import evaluate
    from keras_rl_parallel.agents.loading import load
    from keras_rl_parallel.agents.play import Video
    from keras_rl_parallel.algorithms.d3qn import D3QNConfig
    from keras_rl_parallel.algorithms.ddpg import DDPGConfig
    from keras_rl_parallel.algorithms.ppo import PPOConfig
    from keras_rl_parallel.algorithms.sac import SACConfig
    from keras_rl_parallel.algorithms.td3 import TD3Config
    from keras_rl_parallel.comparison.comparison import Comparison, compare
    from keras_rl_parallel.handwritten.acceleration import accelerate
    from keras_rl_parallel.handwritten.parallel import restore_best, run_parallel
    from keras_rl_parallel.sweeps.sweep import SweepResult, sweep
    from keras_rl_parallel.training.results import Evaluation, History

__all__ = [
    "D3QN",
    "DDPG",
    "PPO",
    "SAC",
    "TD3",
    "Comparison",
    "D3QNConfig",
    "DDPGConfig",
    "DivergenceError",
    "EnvError",
    "Evaluation",
    "History",
    "PPOConfig",
    "RunError",
    "SACConfig",
    "SweepResult",
    "TD3Config",
    "Video",
    "__version__",
    "accelerate",
    "callbacks",
    "compare",
    "evaluate",
    "extend",
    "load",
    "restore_best",
    "run_parallel",
    "sweep",
]

# Imported on first use: every actor imports this package, and needs none of them.
_HOMES = {
    **dict.fromkeys(("D3QN", "DDPG", "PPO", "SAC", "TD3"), "agents.builtin"),
    "D3QNConfig": "algorithms.d3qn",
    "DDPGConfig": "algorithms.ddpg",
    "PPOConfig": "algorithms.ppo",
    "SACConfig": "algorithms.sac",
    "TD3Config": "algorithms.td3",
    "Evaluation": "training.results",
    "History": "training.results",
    "Video": "agents.play",
    "accelerate": "handwritten.acceleration",
    **dict.fromkeys(("restore_best", "run_parallel"), "handwritten.parallel"),
    **dict.fromkeys(("Comparison", "compare"), "comparison.comparison"),
    "evaluate": "agents.evaluation",
    "load": "agents.loading",
    "SweepResult": "sweeps.sweep",
    "sweep": "sweeps.sweep",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("callbacks", "extend"):
            return importlib.import_module(f"{__name__}.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
