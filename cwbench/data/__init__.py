"""Getting images to the harness: downloads, users' datasets, inspection and streams."""
