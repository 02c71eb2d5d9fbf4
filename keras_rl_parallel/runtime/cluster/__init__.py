"""Internal: runs this package's processes on the nodes of a Ray cluster."""
