"""The settings with which runs, models and sweeps of format 1 go on training."""

from collections.abc import Mapping, Sequence
from typing import Any

from keras_rl_parallel.algorithms.config import AgentConfig
from keras_rl_parallel.envs.actions import DiscreteActions
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.networks.defaults import image_side

_NOT_STORED = {
    "gamma_start": None,
    "loss": "huber",
    "average_weights": False,
    "weight_decay": 0.0,
    "epsilon_start": 0.0,
    "epsilon_end": 0.0,
    "max_action_repeat": 1,
    "correlated_noise": False,
    "actor_warmup_updates": 0,
    "extra_updates": False,
    "recent_share": 0.0,
    "predict_dynamics": False,
    "policy_delay": 1,  # Of SAC.
}
_PRESETS_COPY_INTERVAL = 100


def upgraded(stored: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Stored settings, with those of `names` that format 1 lacks as they were in effect."""
    settings = {name: value for name, value in _NOT_STORED.items() if name in names} | dict(stored)
    copies = stored.get("target_update_interval") == "auto" and stored.get("tau") == 1
    if copies and stored.get("preset") and "recent_share" not in stored:
        settings["target_update_interval"] = _PRESETS_COPY_INTERVAL
    return settings


def format_1_defaults(
    config: AgentConfig, spaces: Spaces, without_preset: AgentConfig
) -> dict[str, Any]:
    """For a sweep's trial that had not begun, and so has stored nothing."""
    defaults: dict[str, Any] = {"reward_scale": 1.0, "normalize_observations": False}
    defaults |= {"n_step": 3, "importance_exponent": 0.4}
    if config.preset:
        since_changed = "hidden", "batch_size", "learning_rate", "prioritized", "target_entropy"
        defaults |= {name: getattr(without_preset, name, None) for name in since_changed}
        defaults |= {"preset": config.preset, "tau": config.tau, "target_update_interval": "auto"}
    if isinstance(spaces.action, DiscreteActions):
        defaults |= {"epsilon_start": 1.0, "epsilon_end": 0.02}
        defaults |= {} if image_side(spaces.observation) else {"learning_rate": 1e-3}
    else:
        defaults |= {"tau": 0.005, "noise": "gaussian"}
        defaults |= {"updates_per_step": 4} if config.preset else {}
        defaults["policy_delay"] = 2 if "target_noise_std" in config.names() else 1
    return {name: value for name, value in defaults.items() if name in config.names()}
