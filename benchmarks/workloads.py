"""The "small" workload, which every library runs: plain DQN, 64-64, on CartPole."""

ENV = "CartPole-v1"
HIDDEN = [64, 64]
BATCH_SIZE = 64
UPDATES_PER_STEP = 0.25
# The learning rate and target interval are those that RL Baselines3 Zoo gives for CartPole.
LEARNING_RATE = 2.3e-3
BUFFER_SIZE = 100_000
WARMUP_STEPS = 1_000
TARGET_INTERVAL_UPDATES = 128
EPSILON_END = 0.02
EPSILON_DECAY_SHARE = 0.2
# Timing starts after this share of the steps, when imports and compilation are long over.
UNTIMED_SHARE = 0.2
