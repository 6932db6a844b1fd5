"""Plumbing that knows nothing of concepts: errors, the console, files and the cache."""
