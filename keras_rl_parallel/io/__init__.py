"""Internal: the run folder and the files in it."""
