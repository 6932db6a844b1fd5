"""Runs methods on a task: `plan` checks a request, and `execute` carries it out."""

from cwbench.runner.execution import Outcome, execute
from cwbench.runner.planning import Job, Plan, plan

__all__ = ["Job", "Outcome", "Plan", "execute", "plan"]
