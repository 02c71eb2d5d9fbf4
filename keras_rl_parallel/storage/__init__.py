"""Internal: the run folder and model files."""
