"""Turns a request into runs. Every mistake is found here, before the long work."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from torch import nn

from cwbench.api import ConceptMethod, Metric, Task
from cwbench.engine.checks import check_method, check_metric, check_site
from cwbench.engine.site import Site, load
from cwbench.engine.spec import RunSpec, configure_task
from cwbench.plugins.containment import contained
from cwbench.plugins.registry import METHODS, METRICS
from cwbench.plugins.settings import configure, under
from cwbench.records import PROTOCOLS
from cwbench.runner.request import Request
from cwbench.runner.run import Run, defaults_of
from cwbench.support import cache
from cwbench.support.console import warn
from cwbench.support.errors import UserError, unknown
from cwbench.support.exits import Exited
from cwbench.support.folders import cache_folder, require_writable
from cwbench.training.budget import Budget

# A sweep plans each of its seeds and layers.
_warn_once = lru_cache(warn)


def plan(
    request: Request,
    task: Task | None = None,
    net: nn.Module | None = None,
    classes: Sequence[type[ConceptMethod]] = (),
) -> list[Run]:
    """A run for each seed and method. A task, a network and classes may stand in for names."""
    spec = _spec(request, task, net)
    named = [METHODS.load(name) for name in request.methods if name != "all"] + list(classes)
    others = METHODS.available() if "all" in request.methods else []
    methods = _configured(list(dict.fromkeys(named + others)), request)
    asked = [METRICS.load(name) for name in request.metrics if name != "all"]
    cache.limit()
    require_writable(request.results, "--results")
    require_writable(cache_folder(), "CWBENCH_CACHE")

    site = load(spec)
    if not site.splits.bank:
        raise UserError(
            "The data has classes but no concepts. Add some, or have them planted in it with "
            "--task planted --set task.base=folder."
        )
    check_site(site)
    metrics = metrics_for(site, asked, every="all" in request.metrics)
    methods = [method for method in methods if _suits(method, site, type(method) in named)]
    # Each run gets its own copy of its method, so that no fit sees what another left behind.
    return [
        Run(site, method.model_copy(deep=True), seed, metrics, request.results, request.checkpoints)
        for seed in dict.fromkeys(request.seeds)
        for method in methods
    ]


def _spec(request: Request, task: Task | None, net: nn.Module | None) -> RunSpec:
    protocol = PROTOCOLS[request.protocol]
    return RunSpec(
        task or configure_task(request.task, protocol, request.settings),
        request.data,
        request.backbone if net is None else net,
        request.weights,
        request.layer,
        None if request.concepts is None else tuple(request.concepts),
        protocol,
        configure(Budget, under("train", request.settings)),
        request.validation,
        request.device,
        request.batch_size,
    )


def metrics_for(site: Site, asked: Sequence[type[Metric]], every: bool = False) -> list[Metric]:
    """The usual ones that this site can give, and those `asked` for, which it must."""
    usual = [metric for metric in METRICS.available() if metric.default or every]
    usual += map(METRICS.load, site.spec.task.main_metrics)
    chosen = []
    for kind in dict.fromkeys([*usual, *asked]):
        try:
            check_metric(metric := kind(), site)
            chosen.append(metric)
        except UserError:
            if kind in asked:
                raise
    return chosen


def _suits(method: ConceptMethod, site: Site, named: bool) -> bool:
    try:
        with suppress(Exited), contained():  # An exit is reported when its turn comes.
            check_method(method, site)
    except UserError as error:
        if named:
            raise
        _warn_once(f"{error} It is left out.")
        return False
    return True


def _configured(classes: Sequence[type[ConceptMethod]], request: Request) -> list[ConceptMethod]:
    """A bare key goes to each method that has it; `METHOD.key` to that method alone."""
    if not classes:
        raise UserError("No method was named. `cwbench list` shows them.")
    owners = ["train", "task", *(method.name for method in classes)]
    for key, value in request.settings.items():
        if not any(under(owner, {key: value}) for owner in ["", *owners]):
            raise unknown("prefix of a setting", key.rpartition(".")[0], owners)
    bare = under("", request.settings)
    fields = [key for method in classes for key in method.model_fields]
    for key in bare.keys() - set(fields):
        budget = [f"train.{key}" for key in Budget.model_fields]
        raise unknown("setting", key, [*fields, *budget], "`cwbench list settings` shows them.")
    return [
        configure(
            method,
            defaults_of(method, PROTOCOLS[request.protocol])
            | {key: value for key, value in bare.items() if key in method.model_fields}
            | under(method.name, request.settings),
        )
        for method in classes
    ]
