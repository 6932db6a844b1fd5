"""Finds methods, tasks and metrics: built in, installed, or in a user's file."""

import importlib
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Generic, TypeVar

from cwbench.api import ConceptMethod, Metric, Plugin, Task
from cwbench.api.classifier import as_method
from cwbench.plugins.code import load_object
from cwbench.support.console import warn
from cwbench.support.errors import UserError, unknown

P = TypeVar("P", bound=Plugin)


@dataclass(frozen=True)
class Registry(Generic[P]):
    kind: str
    base: Any
    package: str
    """Holds the built-in plugins. Modules whose names begin with `_` are helpers."""

    def load(self, name: str) -> type[P]:
        """A plugin by its name, or as `FILE.py:Class` or `package.module:Class`."""
        if ":" in name or name.endswith(".py"):
            return self.accept(load_object(name), name)
        names = []
        for label, found in self._scan(likely=name):
            if isinstance(found, UserError):
                if label == name:
                    raise found
            elif name.lower() in (label.lower(), found.name.lower()):
                return found
            names.append(label)
        raise unknown(self.kind, name, names)

    def available(self) -> list[type[P]]:
        """Every plugin that loads. A broken one is named, and does not break the others."""
        plugins: list[type[P]] = []
        for label, found in self._scan():
            if isinstance(found, UserError):
                warn(f"The {self.kind} {label!r} is broken and left out. {found}")
            elif found not in plugins:
                plugins.append(found)
        return plugins

    def accept(self, found: Any, spec: str) -> type[P]:
        if self.base is ConceptMethod:
            found = as_method(found)
        if self.base not in getattr(found, "__mro__", ()):
            raise UserError(f"{spec} is not a subclass of cwbench.api.{self.kind.title()}.")
        if found.__abstractmethods__:
            raise UserError(f"{spec} must define {', '.join(sorted(found.__abstractmethods__))}.")
        if not isinstance(getattr(found, "name", None), str):
            raise UserError(f'{spec} has no name. Add name = "my-{self.kind}" to the class.')
        return found

    def origin(self, plugin: type[P]) -> str:
        """Where a plugin comes from, which tells two of one name apart. Empty if built in."""
        module = plugin.__module__
        if module.startswith(f"{self.package}."):
            return ""
        if module.startswith("_cwbench_file_"):
            module = Path(str(sys.modules[module].__file__)).name
        return f"{module}:{plugin.__qualname__}"

    def _scan(self, likely: str = "") -> Iterator[tuple[str, type[P] | UserError]]:
        """Import lazily, starting with the module that probably holds `likely`."""
        modules = pkgutil.iter_modules(importlib.import_module(self.package).__path__)
        names = [module.name for module in modules if not module.name.startswith("_")]
        for name in sorted(names, key=lambda name: name != likely.replace("-", "_")):
            try:
                module = importlib.import_module(f"{self.package}.{name}")
            except Exception as error:
                yield name.replace("_", "-"), UserError(f"{name}.py fails to import: {error!r}")
                continue
            for found in vars(module).values():
                defined_here = inspect.isclass(found) and found.__module__ == module.__name__
                if defined_here and issubclass(found, self.base) and "name" in vars(found):
                    yield found.name, found
        for point in entry_points(group=f"cwbench.{self.kind}s"):
            try:
                yield point.name, self.accept(load_object(point.value), point.value)
            except UserError as error:
                yield point.name, error


METHODS: Registry[ConceptMethod] = Registry("method", ConceptMethod, "cwbench_baselines")
TASKS: Registry[Task] = Registry("task", Task, "cwbench_tasks")
METRICS: Registry[Metric] = Registry("metric", Metric, "cwbench.metrics")
