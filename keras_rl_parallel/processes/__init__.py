"""Internal: this package's own processes: how they are started, spoken to and ended."""
