"""Internal: starts, supervises and ends this package's processes, here or on a Ray cluster."""
