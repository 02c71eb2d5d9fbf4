"""Internal: the actors, which step envs with a NumPy policy, and their pool."""
