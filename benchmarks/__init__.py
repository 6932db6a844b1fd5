"""Speed benchmarks: `python -m benchmarks --help`."""

import os

# The profiler that finds peak memory would log every start and stop.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")
