"""Internal: the algorithms, each in one module. `keras_rl_parallel.extend` shows their parts."""
