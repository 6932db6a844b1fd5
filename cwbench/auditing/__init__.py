"""Auditing and repairing a user's own model, under the `frozen` protocol."""
