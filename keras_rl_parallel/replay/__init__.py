"""Internal: replay storage, n-step returns, priorities and the update-to-step limiter."""
