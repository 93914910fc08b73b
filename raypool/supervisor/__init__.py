"""The supervisor, which starts, watches, replaces and scales the other actors."""
