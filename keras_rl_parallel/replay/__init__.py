"""Internal: replay storage, n-step returns, priorities and the schedule of updates."""
