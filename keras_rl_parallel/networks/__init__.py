"""Internal: default networks, checks of a user's model, and its translation for actors."""
