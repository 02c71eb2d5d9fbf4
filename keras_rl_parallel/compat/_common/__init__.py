"""Internal: what the drop-in classes share."""
