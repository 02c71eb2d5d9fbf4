"""Internal: turns whatever the user gave into a checked env."""
