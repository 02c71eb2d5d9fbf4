"""Internal: small helpers that every layer may use."""
