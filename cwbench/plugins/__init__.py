"""Finding plugins, loading a user's code, and checking settings."""
