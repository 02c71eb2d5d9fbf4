"""Our agent for a workload."""

import functools
from typing import Any

import keras_rl_parallel as krp
from benchmarks.common import workloads


def default_agent(name: str, seed: int, **settings: Any) -> Any:
    algorithm, env, _ = workloads.DEFAULTS[name]
    return getattr(krp, algorithm)(env, seed=seed, **settings)


def agent_for(work: workloads.Workload, seed: int, all_of_d3qn: bool = False) -> Any:
    is_stock = work.env in ("CartPole-v1", "Pendulum-v1")
    env = work.env if is_stock else functools.partial(workloads.make_env, work.env)
    settings = {
        "hidden": work.hidden,
        "batch_size": work.batch_size,
        "updates_per_step": work.updates_per_step,
        "buffer_size": work.buffer_size,
        "warmup_steps": work.warmup_steps,
        "learning_rate": workloads.LEARNING_RATE,
        "n_step": 3 if all_of_d3qn else 1,
        # The peers do none of this, and the work is to be the same.
        "gamma_start": None,
        "normalize_observations": False,
        "weight_decay": 0,
        "max_action_repeat": 1,
    }
    if work.algorithm != "DQN":
        plain = {"reward_scale": 1, "tau": 0.005, "epsilon_start": 0, "epsilon_end": 0}
        return _agent(work.algorithm, env, seed, settings | plain)
    plain = {
        "reward_scale": workloads.REWARD_SCALE,
        "loss": "huber",
        "average_weights": False,
        "target_update_interval": workloads.TARGET_INTERVAL_UPDATES,
        "epsilon_end": workloads.EPSILON_END,
        **dict.fromkeys(("double", "dueling", "prioritized"), all_of_d3qn),
    }
    return _agent("D3QN", env, seed, settings | plain)


def _agent(algorithm: str, env: Any, seed: int, settings: dict[str, Any]) -> Any:
    """An earlier version, to compare with, lacks the settings that turn later features off."""
    known = getattr(krp, f"{algorithm}Config").names()
    return getattr(krp, algorithm)(
        env, seed=seed, **{k: settings[k] for k in known if k in settings}
    )
