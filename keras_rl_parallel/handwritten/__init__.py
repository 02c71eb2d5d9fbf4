"""Speeds up and parallelises an agent that the user has written, with its own loop."""
