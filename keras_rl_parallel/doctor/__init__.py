"""Internal: what `krp doctor` checks."""
