"""Replaces keras-rl and keras-rl2: write `keras_rl_parallel.compat.rl` for `rl`."""
