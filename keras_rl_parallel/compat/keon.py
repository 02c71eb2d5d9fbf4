"""Replaces the `DQNAgent` of keon/deep-q-learning. `krp.D3QN` is its native equivalent."""

from __future__ import annotations

from collections import deque
from typing import Any

from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.settings import as_path, one_of, whole
from keras_rl_parallel.compat._common.models import Name
from keras_rl_parallel.compat._common.q_agent import QAgent
from keras_rl_parallel.io.weights_file import write_weights_file
from keras_rl_parallel.learner.devices import Devices

__all__ = ["DQNAgent"]

_USUAL_BATCH_SIZE = 32


class DQNAgent(QAgent):
    """A DQN for a loop that you write.

    Args:
        state_size: Numbers in a state.
        action_size: Actions to choose from.
        variant: Whose defaults to take: "dqn", "dqn_batch" (one update for each `replay`, not for
            each sample) or "ddqn" (Huber loss, a faster decay, and a target network at once).
        devices: Where updates run, as for `krp.D3QN`.
    """

    def __init__(
        self, state_size: int, action_size: int, *, variant: str = "dqn", devices: Devices = "auto"
    ) -> None:
        self._use_devices(devices)
        self._variant = one_of("dqn", "dqn_batch", "ddqn").check("variant", variant)
        self._uses_target = variant == "ddqn"
        self.state_size = state_size
        self.action_size = whole(1).check("action_size", action_size)
        self.memory = deque(maxlen=2000)
        self.gamma = 0.95
        self.epsilon = 1.0
        self.epsilon_min = 0.01
        self.epsilon_decay = 0.99 if variant == "ddqn" else 0.995
        self.learning_rate = 0.001

    def memorize(self, state: Any, action: Any, reward: Any, next_state: Any, done: Any) -> None:
        self._ready(self.memory).append((state, action, reward, next_state, done))

    def remember(self, state: Any, action: Any, reward: Any, next_state: Any, done: Any) -> None:
        """The earlier name of `memorize`."""
        self._ready(self.memory).append((state, action, reward, next_state, done))

    def act(self, state: Any) -> int:
        return self._epsilon_greedy(state, self.epsilon)

    def replay(self, batch_size: int) -> float:
        """Learn from so many transitions, decay epsilon, and return the mean loss."""
        batch_size = whole(1).check("batch_size", batch_size)
        if not self.memory:
            raise ValueError("There is nothing to replay yet. Call `memorize` first.")
        size, count = (batch_size, 1) if self._variant == "dqn_batch" else (1, batch_size)
        has_own_update = type(self).update_target_model is not DQNAgent.update_target_model
        bootstrap = "double" if self._uses_target or has_own_update else "online"
        rule = self._rule(_USUAL_BATCH_SIZE, bootstrap)
        replay = self._ready(self.memory).replay
        metrics = self._drop_in_models.update(
            rule, self._current_hyperparameters, replay, size, count
        )
        if self.epsilon > self.epsilon_min:
            self.epsilon *= self.epsilon_decay
        assert metrics is not None
        return metrics["loss"]

    def update_target_model(self) -> None:
        """Copy the model to the target. From the first call on, targets are double DQN's."""
        self._uses_target = True
        self._drop_in_models.move_targets(1)

    def load(self, name: Name) -> None:
        self.load_weights(name)

    def save(self, name: Name) -> None:
        """Write the weights alone."""
        write_weights_file(self.model, as_path(name))

    def _build_model(self) -> keras.Model:
        hidden = [keras.layers.Dense(24, activation="relu") for _ in range(2)]
        layers = [keras.Input((self.state_size,)), *hidden, keras.layers.Dense(self.action_size)]
        model = keras.Sequential(layers)
        model.compile(self._new_optimizer(), self._huber_loss if self._variant == "ddqn" else "mse")
        return model

    def _new_optimizer(self) -> keras.Optimizer:
        return keras.optimizers.Adam(self.learning_rate)

    def _huber_loss(self, y_true: Any, y_pred: Any, clip_delta: float = 1.0) -> Any:
        return tf.reduce_mean(keras.losses.huber(y_true, y_pred, clip_delta))
