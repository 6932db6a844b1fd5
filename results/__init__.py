"""The published records, installed as `cwbench_results`."""
