"""Loading users' code by `FILE:NAME`, and hashing it so that no result outlives a change."""

import ast
import hashlib
import importlib
import inspect
import sys
import types
import uuid
from collections.abc import Iterator
from pathlib import Path

from cwbench.support.errors import UserError, unknown
from cwbench.support.files import digest

_OUR_ROOT = Path(__file__).parents[2]
_LAYER_PACKAGE = ("cwbench", "nn")
_OUR_MATHEMATICS = (_LAYER_PACKAGE, ("cwbench", "metrics"))
_INTERFACES = ("cwbench.api", "pydantic", "abc", "builtins", "typing")


def names_code(name: str) -> bool:
    """Whether loading this name would run a user's file. A stored file must never choose that."""
    return ":" in name.removeprefix("timm:") or name.endswith(".py")


def load_object(spec: str) -> object:
    """The object named by `path/to/file.py:name` or `package.module:name`."""
    where, _, name = spec.rpartition(":")
    if not where or not name.isidentifier():
        raise UserError(f"{spec!r} names no object. Write FILE.py:NAME.")
    path = Path(where).expanduser()
    if where.endswith(".py") and not path.is_file():
        raise UserError(f"There is no file {path.absolute()}.")
    try:
        module = _run_file(path) if where.endswith(".py") else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise UserError(f"{where} fails to import: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise unknown(f"name in {where}:", name, [key for key in vars(module) if key[0] != "_"])
    return getattr(module, name)


def _run_file(path: Path) -> types.ModuleType:
    path = path.resolve()
    module = types.ModuleType(f"_cwbench_file_{digest(path)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # Not through importlib, whose bytecode cache misses an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def source_digest(code: object) -> str:
    """A hash of the files that define a class or function, and of the local files they import.

    Local means the same package, the same folder for a loose file, and the parts of `cwbench.nn`
    and of the metrics that it names.
    Code typed into a notebook has no file, so it gets a new hash each time.
    """
    files: set[Path] = set()
    for owner in inspect.getmro(code) if inspect.isclass(code) else [code]:
        name = getattr(owner, "__module__", "")
        if any(name == known or name.startswith(f"{known}.") for known in _INTERFACES):
            continue
        file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        if file.suffix != ".py" or not file.is_file():
            return uuid.uuid4().hex[:16]
        _collect(file, files)
    contents = (file.read_bytes().replace(b"\r\n", b"\n") for file in files)
    hashes = sorted(hashlib.sha256(content).hexdigest() for content in contents)
    return digest(getattr(code, "__qualname__", ""), hashes)


def _collect(file: Path, found: set[Path]) -> None:
    if file not in found:
        found.add(file)
        for imported in _local_imports(file):
            _collect(imported, found)


def _local_imports(file: Path) -> Iterator[Path]:
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    package = file.parent.relative_to(root).parts
    for parts in _imported_names(file, package):
        if parts[:2] in _OUR_MATHEMATICS:
            stem = _OUR_ROOT.joinpath(*parts)
        elif parts[0] != "cwbench" and (not package or parts[0] == package[0]):
            stem = root.joinpath(*parts)
        else:
            continue
        yield from filter(Path.is_file, [stem.with_suffix(".py"), stem / "__init__.py"])


def _imported_names(file: Path, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            base += tuple(node.module.split(".")) if node.module else ()
            if base == _LAYER_PACKAGE:
                yield from (_defining_module(alias.name) for alias in node.names)
                continue
            if base:
                yield base
            yield from ((*base, alias.name) for alias in node.names)


def _defining_module(name: str) -> tuple[str, ...]:
    """Where a name of `cwbench.nn` comes from, so that a method depends on no more than that."""
    for node in ast.parse(_OUR_ROOT.joinpath(*_LAYER_PACKAGE, "__init__.py").read_bytes()).body:
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return tuple(str(node.module).split("."))
    return _LAYER_PACKAGE if name == "*" else (*_LAYER_PACKAGE, name)
