"""The user's own classes and concepts."""

import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from cwbench.api import ImageFiles, Splits, Task, UserError
from cwbench_tasks import _labels, _layouts, _tables
from cwbench_tasks._examples import (
    TEST_SHARE,
    Examples,
    Findings,
    ImageSize,
    assemble,
    held_out,
    linked,
    rarest,
    runnable,
)
from cwbench_tasks._folders import files_in
from cwbench_tasks._listing import EITHER, NO_CLASS, PRESENT, TEST, UNKNOWN, Listing
from cwbench_tasks._places import published_weights

_MAX_TOML_BYTES = 10**7
_Folders = Annotated[
    list[str],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class Description(BaseModel):
    """A cwbench.toml. Its paths start at the data folder."""

    model_config = ConfigDict(extra="forbid")

    name: str | None = None
    classes: dict[str, _Folders] = {}
    concepts: dict[str, _Folders] = {}
    negatives: _Folders = []
    table: _labels.Columns | None = None


class Folder(Task):
    """Your own classes and concepts, as image folders or a CSV of paths and labels."""

    name = "folder"

    image_size: ImageSize = None
    """In pixels. By default the images' own, up to 224."""
    toml: Path | None = None
    """The file that describes the data. By default cwbench.toml in the data folder, if any."""
    classes: str | None = None
    """Where classes and concepts lie side by side: the classes' folders, separated by commas."""
    test_share: float = Field(TEST_SHARE, gt=0, lt=1)
    """Held out where the data has no split of its own."""

    def load(self, root: Path) -> Splits:
        findings = Findings()
        toml = self.toml.expanduser() if self.toml else root / "cwbench.toml"
        description = _describe(toml) if self.toml or toml.exists() else Description()
        listing = self._list(root, description, findings)
        if len(listing.classes) < 2 or not listing.bank:
            raise UserError(
                f"{root} gives {len(listing.classes)} classes and {len(listing.bank)} concepts. "
                "At least two classes and one concept are needed."
            )
        everything = findings.readable(ImageFiles(listing.paths), np.arange(len(listing.paths)))
        rows, content = everything.labels, everything.groups
        labels, states, sides = listing.labels[rows], listing.states[rows], listing.sides[rows]
        groups = linked(content, np.array(listing.owners)[rows]) if listing.owners else content

        known = states != UNKNOWN
        present = _in_any_copy(states == PRESENT, content) & known
        in_main, in_concept = labels != NO_CLASS, known.any(axis=1)
        test, ours = sides == TEST, sides == EITHER
        if ours.any():
            strata = np.where(in_main, labels, -2 - rarest(present))
            test[ours] = held_out(groups[ours], strata[ours], self.test_share)
        _doubt(listing.classes, labels, content, groups, test, findings)

        main = Examples(everything.images, labels, groups)
        concept = replace(main, labels=present, known=None if known[in_concept].all() else known)
        source = description.name or f"{len(rows):,} images in {len(listing.classes)} classes"
        splits = assemble(
            (main[in_main & ~test], main[in_main & test]),
            (concept[in_concept & ~test], concept[in_concept & test]),
            findings,
            self.image_size,
            label=source + (", split by cwbench" if ours.any() else ""),
            classes=listing.classes,
            bank=listing.bank,
            concepts=listing.bank,
            weights=published_weights(listing.classes),
        )
        return runnable(splits)

    def _list(self, root: Path, description: Description, findings: Findings) -> Listing:
        if self.classes:
            chosen = [name.strip() for name in self.classes.split(",")]
            return _layouts.list_images(*_layouts.side_by_side(root, chosen, findings))
        if description.table:
            return _labels.list_rows(root, description.table, findings)
        if description.classes:
            concepts = _layouts.named(root, description.concepts)
            concepts += [_layouts.Source(None, root / path) for path in description.negatives]
            return _layouts.list_images(_layouts.named(root, description.classes), concepts)
        if sources := _layouts.recognise(root, findings):
            return _layouts.list_images(*sources)
        if tables := [path.name for path in files_in(root, *_tables.SUFFIXES)]:
            if tables[1:]:
                raise UserError(f"{root} holds {', '.join(tables)}. Name one in a cwbench.toml.")
            return _labels.list_rows(root, _labels.Columns(file=tables[0]), findings)
        return _layouts.list_images(*_layouts.side_by_side(root, (), findings))


def _describe(path: Path) -> Description:
    if not path.is_file():
        raise UserError(f"No file at {path}.")
    if path.stat().st_size > _MAX_TOML_BYTES:
        raise UserError(f"{path} is over the limit of {_MAX_TOML_BYTES // 10**6} MB.")
    try:
        found = Description.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            keys = (_labels.Columns if fault["loc"][1:] else Description).model_fields
            raise UserError(f"{path}: unknown key {where}. Use {', '.join(keys)}.") from None
        raise UserError(f"{path}: {where}: {fault['msg']}.") from None
    folders = found.classes or found.concepts or found.negatives
    if folders and (found.table or not (found.classes and found.concepts)):
        raise UserError(f"{path} needs either both [classes] and [concepts], or [table] alone.")
    return found


def _in_any_copy(present: np.ndarray, content: np.ndarray) -> np.ndarray:
    """An image that lies in two concepts' folders shows both, and is a negative of neither."""
    distinct, copy_of = np.unique(content, return_inverse=True)
    merged = np.zeros((len(distinct), present.shape[1]), bool)
    rows, concepts = np.nonzero(present)
    merged[copy_of[rows], concepts] = True
    return merged[copy_of]


def _doubt(
    classes: list[str],
    labels: np.ndarray,
    content: np.ndarray,
    groups: np.ndarray,
    test: np.ndarray,
    findings: Findings,
) -> None:
    """Note what looks like a slip in the user's own labels or split."""
    in_main = labels != NO_CLASS
    pairs = np.unique(np.stack([content[in_main], labels[in_main]]), axis=1)
    if extra := pairs.shape[1] - len(np.unique(pairs[0])):
        findings.notes.append(f"{extra:,} images are in more than one class.")
    trained = ~test & ~np.isin(content, content[test])
    if shared := len(np.intersect1d(groups[trained], groups[test])):
        findings.notes.append(f"{shared:,} groups are in both splits, which flatters every score.")
    for side, name in ((~test, "training"), (test, "test")):
        if absent := np.setdiff1d(np.arange(len(classes)), labels[side]).tolist():
            findings.notes.append(
                f"{len(absent)} classes have no {name} image, such as {classes[absent[0]]!r}."
            )
