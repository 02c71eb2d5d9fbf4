"""The tasks that are to be solved, with the peers' settings as rl-baselines3-zoo publishes them."""

from typing import Any, NamedTuple

EVALUATIONS, EPISODES = 20, 20
FIRST_SEED = 1_000_000_000


class Task(NamedTuple):
    ours: str
    theirs: str
    score: float
    steps: int
    seeds: int
    published: dict[str, Any]

    @property
    def eval_every(self) -> int:
        return self.steps // EVALUATIONS


def _dqn(**settings: Any) -> dict[str, Any]:
    return {"policy_kwargs": {"net_arch": [256, 256]}, "gamma": 0.99, **settings}


TASKS = {
    "CartPole-v1": Task(
        *("D3QN", "DQN", 475, 100_000, 5),
        _dqn(
            learning_rate=2.3e-3,
            batch_size=64,
            buffer_size=100_000,
            learning_starts=1000,
            train_freq=256,
            gradient_steps=128,
            target_update_interval=10,
            exploration_final_eps=0.04,
            exploration_fraction=0.16 * 50_000 / 100_000,  # The share is of its own 50,000 steps.
        ),
    ),
    "LunarLander-v3": Task(
        *("D3QN", "DQN", 200, 300_000, 3),
        _dqn(
            learning_rate=6.3e-4,
            batch_size=128,
            buffer_size=50_000,
            learning_starts=0,
            train_freq=4,
            gradient_steps=4,
            target_update_interval=250,
            exploration_final_eps=0.1,
            exploration_fraction=0.12 * 100_000 / 300_000,
        ),
    ),
    "Pendulum-v1": Task("SAC", "SAC", -200, 20_000, 5, {"learning_rate": 1e-3}),
}
