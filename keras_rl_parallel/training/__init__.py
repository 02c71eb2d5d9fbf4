"""Internal: a run's state, and the trainer that advances it."""
