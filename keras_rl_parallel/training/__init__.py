"""Internal: the run loop, its plan and its evaluations."""
