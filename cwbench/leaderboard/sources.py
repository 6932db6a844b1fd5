"""Finding the records to show."""

from collections.abc import Callable
from importlib import resources
from pathlib import Path

from cwbench.records import Record, read_records
from cwbench.support.console import say
from cwbench.support.errors import UserError, plain, unknown


def published_records() -> list[Record]:
    """The records that ship with the package."""
    try:
        return read_records(Path(str(resources.files("cwbench_results"))))
    except ModuleNotFoundError:
        return []


def load(results: Path | None, published: bool = False) -> list[Record]:
    """The records in `results`; if None, those in ./results, or else the published ones."""
    folder = (results or Path("results")).expanduser()
    if results is not None and not folder.is_dir():
        raise UserError(f"There is no folder {folder}. Give --results the folder of your runs.")
    records = read_records(folder)
    if published:
        records = published_records() + records
    elif not records and results is None and (records := published_records()):
        say(f"No records in {folder.resolve()}: showing the published ones.")
    if not records:
        raise UserError(
            f"No records in {folder.resolve()} (expected TASK/METHOD/RUN.json). "
            "Make some with `cwbench run`, or name their folder with --results."
        )
    return records


def select(
    records: list[Record],
    task: str | None = None,
    protocol: str | None = None,
    layer: str | None = None,
    concepts: str | None = None,
    methods: str | None = None,
) -> list[Record]:
    """Records that pass every filter: with all of `concepts`, and of any of `methods` (a,b,c)."""
    filters: list[tuple[str, str | None, Callable[[Record], list[str]]]] = [
        ("task", task, lambda record: [record.task]),
        ("protocol", protocol, lambda record: [record.protocol]),
        ("layer", layer, _layer_names),
    ]
    filters += [("concept", name, lambda record: record.setup.concepts) for name in split(concepts)]
    for kind, wanted, names in filters:
        if wanted is None:
            continue
        kept = [record for record in records if wanted.lower() in map(str.lower, names(record))]
        if not kept:
            choices = sorted({name for record in records for name in names(record)})
            raise unknown(kind, wanted, choices, "None of the selected records has it.")
        records = kept
    return _of_methods(records, split(methods)) if split(methods) else records


def split(names: str | None) -> list[str]:
    """The distinct names in a list with commas."""
    return list(dict.fromkeys(filter(None, map(str.strip, (names or "").split(",")))))


def _of_methods(records: list[Record], names: list[str]) -> list[Record]:
    known = sorted({record.method for record in records})
    for name in names:
        if plain(name) not in map(plain, known):
            raise unknown("method", name, known, "None of the selected records has it.")
    return [record for record in records if plain(record.method) in map(plain, names)]


def _layer_names(record: Record) -> list[str]:
    return [str(name) for name in (record.setup.layer_number, record.setup.layer) if name]
