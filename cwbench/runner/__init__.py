"""Runs methods on a task: `planning.plan` checks a request, and `execution.execute` runs it."""
