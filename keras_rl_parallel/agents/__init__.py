"""Internal: the agents. Use them as `keras_rl_parallel.D3QN`."""
