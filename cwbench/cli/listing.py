"""`cwbench list`."""

import inspect
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table

from cwbench.cli.run import BackboneName


class What(StrEnum):
    methods = "methods"
    tasks = "tasks"
    metrics = "metrics"
    settings = "settings"
    layers = "layers"


def list_(
    what: Annotated[What | None, typer.Argument(show_default="methods, tasks and metrics")] = None,
    backbone: BackboneName = "resnet18",
    image_size: Annotated[int, typer.Option(min=1, help="For the layers' shapes.")] = 224,
    everything: Annotated[bool, typer.Option("--all", help="Unnumbered layers too.")] = False,
) -> None:
    """Show the methods, tasks and metrics, their settings, or a backbone's layers."""
    from cwbench.api import IntrinsicMethod, Plugin
    from cwbench.plugins.registry import METHODS, METRICS, TASKS
    from cwbench.training.budget import Budget

    if what in (None, What.methods):
        rows = [
            (m.name, "intrinsic" if issubclass(m, IntrinsicMethod) else "post-hoc", _summary(m))
            for m in METHODS.available()
        ]
        _show(("Method", "Family", "Description"), rows)
    if what in (None, What.tasks):
        rows = [(t.name, ", ".join(t.concept_groups), _summary(t)) for t in TASKS.available()]
        _show(("Task", "Concept groups", "Description"), rows)
    if what in (None, What.metrics):
        rows = [(m.name, m.direction, _summary(m)) for m in METRICS.available()]
        _show(("Metric", "Better", "Description"), rows)
    if what is What.settings:
        owners: list[tuple[str, str, type[Plugin]]] = [(m.name, "", m) for m in METHODS.available()]
        owners += [(Budget.name, "", Budget)]
        owners += [("task", f"{task.name}: ", task) for task in TASKS.available()]
        rows = [
            (
                f"{prefix}.{key}",
                str(field.default),
                lead + " ".join((field.description or "").split()),
            )
            for prefix, lead, owner in owners
            for key, field in owner.model_fields.items()
        ]
        _show(("--set", "Default", "Meaning"), rows)
    if what is What.layers:
        from cwbench.backbones import describe_sites, load_backbone

        sites = describe_sites(load_backbone(str(backbone), "none", 2), image_size, everything)
        _show(
            ("--layer", "Module path", "Type", "Output"),
            [(str(s.number or ""), s.path, s.kind, "×".join(map(str, s.shape))) for s in sites],
        )


def _summary(plugin: type) -> str:
    return " ".join(inspect.cleandoc(plugin.__doc__ or "").partition("\n\n")[0].split())


def _show(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(
        *(Column(header, overflow="fold") for header in headers), box=None, pad_edge=False
    )
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False).print(table, "")
