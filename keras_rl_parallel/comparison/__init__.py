"""Sets finished or running runs side by side."""
