"""The open suite: one method on the tasks whose data anyone can have."""

import copy
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch

from cwbench.runner.execution import Outcome, execute
from cwbench.runner.planning import Plan, plan
from cwbench.runner.request import Request
from cwbench.runner.seeds import seeded
from cwbench.support.console import say
from cwbench.support.errors import UserError

# A linear method's run, in forward passes over the task's images: the first fills the cache.
_PASSES_FIRST, _PASSES_LATER = 1.8, 0.3
_TIMED_BATCHES = 8


def plan_suite(requests: Sequence[Request], seeds: Sequence[int]) -> list[list[Plan]]:
    """For each task, a plan for each seed. All are checked before any is carried out."""
    plans = []
    for request in requests:
        say(f"Checking {request.task}.")
        try:
            plans.append(seeded(plan(request), seeds))
        except UserError as error:
            hint = "\nTo run a part of the suite, name its tasks with --task." * bool(plans)
            raise UserError(f"On {request.task}: {error}{hint}") from error
    return plans


def execute_suite(plans: list[list[Plan]]) -> Iterator[Outcome]:
    """Says what is left before each run. It empties `plans`, to free each task's memory in turn."""
    expected = [_expected_seconds(of_task) for of_task in plans]
    total, done = sum(map(len, plans)), 0
    while plans:
        of_task, here = plans.pop(0), expected.pop(0)
        for index, one in enumerate(of_task):
            done += 1
            left = timedelta(seconds=round(sum(here[index:]) + sum(map(sum, expected))))
            say(f"Run {done} of {total}: {one.task}, seed {one.request.seed}. About {left} left.")
            started = time.monotonic()
            yield from execute(one)
            if here[index]:
                slowness = (time.monotonic() - started) / here[index]
                here = [slowness * each for each in here]


def _expected_seconds(plans: Sequence[Plan]) -> list[float]:
    """A first guess for each seed; 0 for a run that is finished already."""
    pending = [not all(job.finished for job in one.jobs()) for one in plans]
    if not any(pending):
        return [0] * len(plans)
    one_pass, first = _forward_seconds(plans[0]), pending.index(True)
    return [
        one_pass * (_PASSES_FIRST if index == first else _PASSES_LATER) * waits
        for index, waits in enumerate(pending)
    ]


@torch.no_grad()
def _forward_seconds(plan: Plan) -> float:
    """For all the main images of the task, on this machine."""
    experiment, cut = plan.experiment, plan.experiment.networks.cut
    net = copy.deepcopy(cut.backbone.net).to(experiment.device).eval()
    batch = torch.cat([cut.example()] * _TIMED_BATCHES).to(experiment.device)
    net(batch).cpu()  # The first call is slower.
    started = time.monotonic()
    net(batch).cpu()
    images = len(experiment.selection.train.main) + len(experiment.selection.test.main)
    return (time.monotonic() - started) * images / len(batch)
