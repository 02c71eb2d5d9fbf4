"""The parts of keras-rl that have no drop-in, and what to use for each."""

from collections.abc import Callable
from typing import Any

_FOR_DISCRETE = "`keras_rl_parallel.compat.rl.agents.DQNAgent`, or `keras_rl_parallel.D3QN`"
_FOR_CONTINUOUS = "`keras_rl_parallel.compat.rl.agents.DDPGAgent`, or `keras_rl_parallel.SAC`"
_INSTEAD = {
    **dict.fromkeys(("SARSAAgent", "SarsaAgent", "CEMAgent"), _FOR_DISCRETE),
    **dict.fromkeys(("NAFAgent", "ContinuousDQNAgent"), _FOR_CONTINUOUS),
    "EpisodeParameterMemory": f"`SequentialMemory` with {_FOR_DISCRETE}",
}


def refusal(name: str) -> ImportError:
    return ImportError(f"keras-rl's {name} has no drop-in replacement. Use {_INSTEAD[name]}.")


def left_out(module: str, *names: str) -> Callable[[str], Any]:
    """A module's `__getattr__`."""

    def refuse(name: str) -> Any:
        if name in names:
            raise refusal(name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return refuse
