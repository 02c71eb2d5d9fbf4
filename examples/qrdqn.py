"""Quantile regression DQN (Dabney et al., 2018), as an algorithm of your own.

It learns the spread of each action's return, and not only its mean. Run this file, or:

    krp train CartPole-v1 --import qrdqn.py --algorithm qrdqn --quantiles 16
"""

import dataclasses

import keras_rl_parallel as krp
from keras_rl_parallel import extend
from keras_rl_parallel.extend import keras, tf  # These load on first use.


@dataclasses.dataclass(frozen=True, kw_only=True)
class QRDQNConfig(extend.AgentConfig):
    quantiles: int = extend.setting(32, extend.whole(1, 1000), "Quantiles of each action's return.")
    target_update_interval: int = extend.setting(
        250, extend.whole(1), "Updates between target updates."
    )


def quantile_huber_loss(quantiles, targets):
    """quantiles, targets: [B, N]. Returns [B]."""
    count = quantiles.shape[1]
    levels = (tf.range(count, dtype=tf.float32)[:, None] + 0.5) / count
    errors = targets[:, None, :] - quantiles[:, :, None]  # [B, quantile, target]
    huber = tf.where(tf.abs(errors) <= 1, 0.5 * tf.square(errors), tf.abs(errors) - 0.5)
    weights = tf.abs(levels - tf.cast(errors < 0, tf.float32))
    return tf.reduce_mean(weights * huber, axis=[1, 2])


class QuantileUpdate(extend.Update):
    def __init__(self, model, config, seed):
        self.config = config
        self.online, self.target = extend.NetworkParameters(model), extend.NetworkParameters(model)
        self.gradient_step = extend.new_gradient_step([self.online], config, seed)
        self.trained = [self.online]
        self.targets = [(self.target, self.online)]
        self.gradient_steps = [self.gradient_step]

    def __call__(self, batch, number):
        values = self.gradient_step.step(self.loss, batch, number)
        is_due = tf.equal(number % self.config.target_update_interval, 0)
        tf.cond(is_due, lambda: self.target.soft_update(self.online, self.config.tau), lambda: None)
        return values

    def loss(self, batch, train):
        step = batch.transitions
        following = self.by_action(self.target(*step.next_observation))
        next_q = tf.where(step.next_masked, -float("inf"), tf.reduce_mean(following, axis=1))
        best = of_action(following, tf.argmax(next_q, axis=1))
        reward = step.reward * extend.reward_factor(self.config)
        targets = tf.stop_gradient(reward[:, None] + step.discount[:, None] * best)

        quantiles = of_action(self.by_action(train(self.online, *step.observation)), step.action)
        q = tf.reduce_mean(quantiles, axis=1)
        error = tf.reduce_mean(targets, axis=1) - q
        return quantile_huber_loss(quantiles, targets), {"q": q, "td_error": error}

    def by_action(self, outputs):
        """From [B, N * actions] to [B, N, actions]."""
        return tf.reshape(outputs, [outputs.shape[0], self.config.quantiles, -1])


def of_action(quantiles, action):
    """quantiles: [B, N, actions]; action: [B]. Returns [B, N]."""
    return tf.reduce_sum(quantiles * tf.one_hot(action, quantiles.shape[2])[:, None], axis=2)


@extend.register("QRDQN")
class QuantileRegression(extend.Algorithm):
    """Quantile regression DQN, for envs with discrete actions."""

    config_type = QRDQNConfig
    outputs_are_values = True  # Quantiles of returns, so they can learn in any units.
    network_settings = ("quantiles",)

    @property
    def outputs(self):
        return self.config.quantiles * self.spaces.action.size

    def default_network(self, role):
        return extend.build_network(self.spaces, self.config, keras.layers.Dense(self.outputs))

    def output_shapes(self, role):
        return {(self.outputs,): "for each quantile in turn, a value for each action"}

    def head(self, outputs):
        """An action's Q-value is the mean of its quantiles."""
        by_action = keras.layers.Reshape((self.config.quantiles, -1))(outputs)
        return keras.layers.GlobalAveragePooling1D()(by_action)

    def new_update(self, networks):
        return QuantileUpdate(networks["model"], self.config, self.seed)

    def policy(self, progress):
        return extend.epsilon_greedy(self.config, progress)


QRDQN = extend.agent_class(QuantileRegression)

if __name__ == "__main__":
    history = QRDQN("CartPole-v1").fit(steps=40_000)
    krp.load(history.run_dir / "best.keras", "CartPole-v1").evaluate()
