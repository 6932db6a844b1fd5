"""One module a benchmark, each with `tables(options) -> Iterator[Table]`."""
