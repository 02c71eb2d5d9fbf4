"""Internal: the `krp` command."""
