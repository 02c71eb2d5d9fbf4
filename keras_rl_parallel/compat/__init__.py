"""Drop-in replacements for older Keras agent classes: `pylessons`, `keon` and `rl`."""
