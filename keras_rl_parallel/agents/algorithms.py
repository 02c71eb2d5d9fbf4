"""The algorithms by name, and the one that suits an action space."""

from typing import Any

from keras_rl_parallel.agents.d3qn import D3QN
from keras_rl_parallel.agents.ddpg import DDPG
from keras_rl_parallel.agents.sac import SAC
from keras_rl_parallel.agents.td3 import TD3
from keras_rl_parallel.envs.actions import BoxActions
from keras_rl_parallel.envs.spaces import Spaces

ALGORITHMS: dict[str, Any] = {"d3qn": D3QN, "ddpg": DDPG, "td3": TD3, "sac": SAC}


def default_algorithm(spaces: Spaces) -> str:
    return "sac" if isinstance(spaces.action, BoxActions) else "d3qn"
