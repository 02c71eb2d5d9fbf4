"""One row: Stable-Baselines3 with its defaults, its best model picked as ours."""

import copy
import time

import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize, sync_envs_normalization

from benchmarks.common import rows
from benchmarks.learning.tasks import FRESH_EPISODES, FRESH_SEED, maker, play
from benchmarks.speed.zoo_settings import EPISODES, EVALUATIONS, FIRST_SEED


class KeepBest(BaseCallback):
    """Keeps the best weights, with the statistics that they were evaluated with."""

    score = -float("inf")

    def _on_step(self) -> bool:
        if self.num_timesteps % (given["steps"] // EVALUATIONS) == 0:
            if given["normalizes"]:
                sync_envs_normalization(env, evaluation_env)
            evaluation_env.seed(FIRST_SEED)
            score, _ = evaluate_policy(self.model, evaluation_env, EPISODES)
            if score >= self.score:
                kept = self.model.policy.state_dict(), getattr(env, "obs_rms", None)
                self.score, (self.weights, self.statistics) = score, copy.deepcopy(kept)
        return self.num_timesteps < given["steps"]


def act(observation):
    observation = env.normalize_obs(observation) if given["normalizes"] else observation
    return model.predict(observation, deterministic=True)[0]


given, started = rows.inputs(), time.monotonic()
torch.set_num_threads(1)
env, evaluation_env = (DummyVecEnv([lambda: Monitor(maker(given["env"])())]) for _ in range(2))
if given["normalizes"]:
    env, evaluation_env = VecNormalize(env), VecNormalize(evaluation_env, training=False)
model = getattr(stable_baselines3, given["algorithm"])("MlpPolicy", env, seed=given["seed"])
model.learn(given["steps"], callback=(best := KeepBest()))
seconds = round(time.monotonic() - started, 1)
model.policy.load_state_dict(best.weights)
if given["normalizes"]:
    env.obs_rms = best.statistics
score = play(given["env"], act, FRESH_SEED + FRESH_EPISODES * given["seed"])
rows.report({"score": score, "seconds": seconds})
