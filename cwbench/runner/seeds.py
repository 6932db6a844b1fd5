"""One plan under several seeds, which then share its data and starting network."""

from collections.abc import Sequence
from dataclasses import replace

from cwbench.runner.planning import Plan


def seeded(plan: Plan, seeds: Sequence[int]) -> list[Plan]:
    """Each gets its own copies of the methods, so that no fit sees what another left behind."""
    return [
        replace(
            plan,
            request=plan.request.model_copy(update={"seed": seed}),
            methods=[method.model_copy(deep=True) for method in plan.methods],
        )
        for seed in seeds
    ]
