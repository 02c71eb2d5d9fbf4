"""The 16 settings. Most are poor on purpose, so that few tie with the winner."""

ENV = "CartPole-v1"
STEPS = 48_000
HIDDEN = [64, 64]
BATCH_SIZE = 64
UPDATES_PER_STEP = 0.5
SPACE = {"learning_rate": [1e-6, 1e-5, 1e-4, 1e-3], "gamma": [0.1, 0.3, 0.9, 0.99]}
