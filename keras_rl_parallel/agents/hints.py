"""What a user may have meant by a setting that an agent does not have."""

from collections.abc import Collection

from keras_rl_parallel.algorithms.config import AgentConfig, RecurrentConfig
from keras_rl_parallel.algorithms.ppo import PPOConfig
from keras_rl_parallel.training.options import FitOptions

_FOR_A_REPLAY = (
    "That is for agents with a replay. PPO learns from each round of steps once, by "
    "`rollout_steps`, `epochs` and `batch_size`, and explores by `entropy_weight`."
)
_OF_OTHER_AGENTS = {
    **dict.fromkeys(AgentConfig.names(), _FOR_A_REPLAY),
    **dict.fromkeys(PPOConfig.names(), "That is for PPO (`--algorithm ppo`)."),
    "model": "Pass the networks as `actor` and `critic`.",
    **dict.fromkeys(("actor", "critic"), "Pass the Q-network as `model`."),
    **dict.fromkeys(("noise", "noise_std"), "That is for DDPG and TD3 (`--algorithm td3`)."),
    **dict.fromkeys(RecurrentConfig.names(), "That is for D3QN and PPO."),
    **dict.fromkeys([*FitOptions.names(), "demonstrations"], "Pass it to `fit` instead."),
}
# Each setting, and what Stable-Baselines3 and MATLAB's toolbox call it.
OTHER_NAMES = {
    "learning_rate": ("lr", "LearnRate"),
    "hidden": ("net_arch", "policy_kwargs", "NumHiddenUnit"),
    "gamma": ("DiscountFactor",),
    "batch_size": ("MiniBatchSize",),
    "max_grad_norm": ("GradientThreshold",),
    "weight_decay": ("L2RegularizationFactor",),
    "buffer_size": ("ExperienceBufferLength",),
    "warmup_steps": ("learning_starts", "NumWarmStartSteps"),
    "updates_per_step": ("train_freq", "gradient_steps", "LearningFrequency"),
    "n_step": ("n_steps", "NumStepsToLookAhead"),
    "tau": ("TargetSmoothFactor",),
    "target_update_interval": ("TargetUpdateFrequency",),
    "double": ("UseDoubleDQN",),
    "epsilon_start": ("exploration_initial_eps", "epsilon", "Epsilon"),
    "epsilon_end": ("exploration_final_eps", "EpsilonMin"),
    "epsilon_decay_steps": ("exploration_fraction", "EpsilonDecay"),
    "noise_std": ("action_noise", "StandardDeviation"),
    "correlated_noise": ("use_sde",),
    "policy_delay": ("PolicyUpdateFrequency",),
    "target_noise_std": ("target_policy_noise",),
    "temperature": ("ent_coef", "EntropyWeight"),
    "target_entropy": ("TargetEntropy",),
    "rollout_steps": ("n_steps", "ExperienceHorizon"),
    "epochs": ("n_epochs", "NumEpoch"),
    "gae_lambda": ("GAEFactor",),
    "clip_range": ("ClipFactor",),
    "entropy_weight": ("ent_coef", "EntropyLossWeight"),
    "recurrent": ("UseRNN",),
}
_OTHER_MEANINGS = {
    "updates_per_step": " It is the updates for each env step, as gradient_steps / train_freq.",
    "epsilon_decay_steps": " It is a number of steps.",
    "rollout_steps": " It counts the steps of all envs.",
    "hidden": " It is a list of layer sizes.",
    "noise_std": " There, 1 is half the action's range.",
}
_OF_OTHER_LIBRARIES = {
    "device": "Did you mean `devices`?",
    "policy": "The network follows the observations. Pass the env first.",
    "tensorboard_log": "Each run writes TensorBoard logs to the `run_dir` of `fit`.",
    "total_timesteps": "Pass it to `fit`, as `steps`.",
    "MaxEpisodes": "Pass it to `fit`, as `episodes`.",
    "MaxStepsPerEpisode": "Pass it to `fit`, as `max_episode_steps`.",
    **dict.fromkeys(("n_envs", "UseParallel"), "`fit` runs in parallel, by its `actors`."),
}


def renamings_for(own: Collection[str]) -> dict[str, str]:
    """By another library's name for one of the settings `own`."""
    return {
        other: f"Did you mean `{ours}`?{_OTHER_MEANINGS.get(ours, '')}"
        for ours, others in OTHER_NAMES.items()
        for other in others
        if ours in own
    }


def hints_for(own: Collection[str]) -> dict[str, str]:
    """By the name that was given, for an agent that has the settings `own`."""
    lacking = {
        other: _OF_OTHER_AGENTS.get(ours, f"That is `{ours}`, which this algorithm lacks.")
        for ours, others in OTHER_NAMES.items()
        for other in others
    }
    return _OF_OTHER_AGENTS | _OF_OTHER_LIBRARIES | lacking | renamings_for(own)
