"""The training that every method gets alike."""
