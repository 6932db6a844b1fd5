"""Lays the tables and exhibits out in sections, and writes the page and its files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from cwbench.leaderboard import flat, tables, wording
from cwbench.leaderboard.grouping import Board, across, partition
from cwbench.leaderboard.headings import layer_name
from cwbench.records import Record
from cwbench.report import curves, importance, matrices
from cwbench.report.choosing import prominence
from cwbench.report.exhibit import Absent, Exhibit, Exhibits, styled, write_text
from cwbench.report.palette import Palette
from cwbench.support.console import track, warn
from cwbench.support.errors import UserError
from cwbench.support.files import digest, slug
from cwbench.support.folders import require_writable

_SIGNATURE = '<meta name="generator" content="cwbench report">'
_PIXELS_AN_INCH = 96


@dataclass(frozen=True)
class Shown:
    """An exhibit once it is saved, so that its figure can be let go."""

    path: str
    title: str
    caption: str
    width: int
    height: int


@dataclass
class Section:
    heading: str
    example: Record
    """Gives the task, protocol and layer that the page filters on."""
    sources: list[Exhibits]
    """Drawn only when the section is written."""
    board: Board | None = None
    """Whose table it shows."""
    note: str = ""
    all_layers: bool = False
    items: list[Shown | Absent] = field(default_factory=list)

    @property
    def layer(self) -> str:
        return "" if self.all_layers else layer_name(self.example)

    @property
    def folder(self) -> str:
        words = f"{self.example.task}-{self.example.protocol}-{self.layer or 'layers'}"
        return f"figures/{slug(words)}-{digest(self.heading, self.board is None)[:8]}"


@dataclass(frozen=True)
class Part:
    title: str
    sections: list[Section]
    note: str = ""


def check_folder(out: Path) -> None:
    """Refuse before the long work, and rather than replace a page of the user's own."""
    for folder in (out, out / "figures"):
        require_writable(folder, "--out")
    page = out / "index.html"
    if page.exists() and not (page.is_file() and _SIGNATURE.encode() in page.read_bytes()):
        raise UserError(f"{page} is not a cwbench report. Move it, or choose another --out.")


def from_records(boards: Sequence[Board], palette: Palette) -> list[Part]:
    by_task = partition(sorted(boards, key=prominence, reverse=True), lambda b: b.example.task)
    leaderboard = [
        Section(board.heading, board.example, _of_board(board, palette), board)
        for of_task in by_task
        for board in of_task
    ]
    layers = [
        Section(
            heading,
            family[0].example,
            [curves.purity_by_layer(family, palette), curves.accuracy_by_layer(family, palette)],
            all_layers=True,
        )
        for heading, family in across(boards, "layer")
        if len(family) > 1
    ]
    counts = [
        Section(heading, family[0].example, [curves.accuracy_by_concept_count(family, palette)])
        for heading, family in across(boards, "concepts")
        if len({len(board.example.setup.concepts) for board in family}) > 1
    ]
    lacking = "No runs differ only in this. Repeat some with another {}."
    return [
        Part("Leaderboard", leaderboard),
        Part("By layer", layers, "" if layers else lacking.format("--layer")),
        Part("By number of concepts", counts, "" if counts else lacking.format("--concepts")),
    ]


def write(parts: Sequence[Part], palette: Palette, out: Path) -> Path:
    """Returns the page. Files of an earlier report are replaced, and nothing is deleted."""
    sections = [section for part in parts for section in part.sections]
    with styled():
        for section in track(sections, "Drawing", len(sections)):
            section.items = [item for s in section.sources for item in _saved(s, section, out)]
            if section.board:
                table = flat.to_csv(flat.rows(section.board))
                write_text(out / section.folder / "leaderboard.csv", table)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cwbench.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters: dict[str, list[str]] = {
        "task": [section.example.task for section in sections],
        "protocol": [section.example.protocol for section in sections],
        "layer": sorted((s.layer for s in sections if s.layer), key=lambda name: name.zfill(4)),
    }
    page = environment.get_template("page.html").render(
        parts=parts,
        filters={name: list(dict.fromkeys(values)) for name, values in filters.items()},
        palette=palette,
        overview=tables.overview,
        wording=wording,
    )
    write_text(out / "index.html", page)
    return out / "index.html"


def _of_board(board: Board, palette: Palette) -> list[Exhibits]:
    return [
        curves.purity_against_accuracy(board, palette),
        matrices.similarity(board),
        matrices.correlation(board),
        importance.overall(board, palette),
        importance.per_class(board),
        importance.all_axes(board, palette),
        importance.attribution(board),
        importance.unmeasured(board),
    ]


def _saved(source: Exhibits, section: Section, out: Path) -> Iterator[Shown | Absent]:
    try:
        for item in source:
            if isinstance(item, Exhibit):
                item.save(out / section.folder)
                width, height = (item.figure.get_size_inches() * _PIXELS_AN_INCH).astype(int)
                yield Shown(
                    f"{section.folder}/{item.name}", item.title, item.caption, width, height
                )
            else:
                yield item
    except UserError as error:
        warn(f"No images for {section.heading}: {error}")
        yield Absent("Image panels", str(error))
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        # A record's details are free-form, and one odd record must not lose the whole report.
        warn(f"A figure of {section.heading} could not be drawn: {error!r}")
        yield Absent("A figure", f"It could not be drawn from these records: {error!r}")
