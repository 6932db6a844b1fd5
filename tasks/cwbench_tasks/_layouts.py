"""Classes and concepts from the names of folders."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torchvision.models import ResNet18_Weights

from cwbench.api import MissingData, UserError
from cwbench_tasks._examples import Findings
from cwbench_tasks._folders import composed, images_under, subfolders
from cwbench_tasks._listing import (
    ABSENT,
    EITHER,
    NO_CLASS,
    PRESENT,
    TEST,
    TRAIN,
    UNKNOWN,
    Listing,
    held_name,
)
from cwbench_tasks._places import in_order

LAYOUT = (
    "classes/<class>/ and concepts/<concept>/; or train/, val/, concept_train/ and concept_test/; "
    "or a CSV of paths and labels; or a cwbench.toml"
)


@dataclass(frozen=True)
class Source:
    """A folder of images, and the class or concept that they show. None: no concept."""

    name: str | None
    folder: Path
    side: int = EITHER


def named(root: Path, folders: Mapping[str, Sequence[str]]) -> list[Source]:
    return [Source(name, root / path) for name, paths in folders.items() for path in paths]


def recognise(root: Path, findings: Findings) -> tuple[list[Source], list[Source]] | None:
    """The classes and concepts of the CW authors' layout or of Captum's tutorial."""
    for home in (root, root / "image", root / "tcav/image", root / "data/tcav/image"):
        inside = {folder.name.lower(): folder for folder in subfolders(home) if subfolders(folder)}
        if concepts := _sources(inside, "concept_", ("concepts",), findings):
            classes = _sources(inside, "", ("classes", "imagenet"), findings)
            if not classes:
                raise MissingData("class folders", home, LAYOUT)
            return _with_random_sets(classes, concepts, findings)
    return None


def side_by_side(
    root: Path, chosen: Sequence[str], findings: Findings
) -> tuple[list[Source], list[Source]]:
    """TCAV's own layout: classes, concepts and random sets in one folder."""
    sources = [source for source in _within(root) if any(images_under(source.folder))]
    names = [str(source.name) for source in sources]
    if len(sources) < 2:
        raise MissingData("folders of classes and concepts", root, LAYOUT)
    listed = ", ".join(names[:8]) + (", …" if names[8:] else "")
    if strangers := [name for name in chosen if name not in names]:
        raise UserError(f"task.classes names {strangers[0]!r}, but {root} holds {listed}.")
    if not chosen:
        imagenet = {name.lower() for name in ResNet18_Weights.DEFAULT.meta["categories"]}
        chosen = [name for name in names if name.lower().replace("_", " ") in imagenet]
        if not chosen or not any(map(_is_random, sources)):
            raise UserError(
                f"Cannot tell classes from concepts among {listed} in {root}. "
                "Name the classes with --set task.classes=a,b, or write a cwbench.toml."
            )
        findings.notes.append(
            f"Assumed that the folders named after ImageNet classes ({', '.join(chosen)}) are the "
            "classes, and the others concepts. To choose: --set task.classes=a,b"
        )
    classes = [source for source in sources if source.name in chosen]
    return _with_random_sets(classes, [s for s in sources if s not in classes], findings)


def list_images(classes: Sequence[Source], concepts: Sequence[Source]) -> Listing:
    """Classes and concepts keep the order of their sources."""
    class_names, bank = _names(classes), _names(concepts)
    paths: list[str] = []
    counts = []
    for source in (*classes, *concepts):
        images = list(images_under(source.folder))
        if not images:
            raise UserError(f"No images in {source.folder}. Add some, or leave the folder out.")
        paths += images
        counts.append(len(images))
    labels = [class_names.index(str(source.name)) for source in classes]
    states = [[UNKNOWN] * len(bank)] * len(classes)
    states += [[PRESENT if s.name == name else ABSENT for name in bank] for s in concepts]
    return Listing(
        class_names,
        bank,
        paths,
        np.repeat(labels + [NO_CLASS] * len(concepts), counts),
        np.repeat(np.array(states, np.int8), counts, axis=0),
        np.repeat([source.side for source in (*classes, *concepts)], counts),
    )


def _names(sources: Iterable[Source]) -> list[str]:
    return list(dict.fromkeys(source.name for source in sources if source.name is not None))


def _within(folder: Path, side: int = EITHER) -> list[Source]:
    return [Source(composed(inner.name), inner, side) for inner in subfolders(folder)]


def _sources(
    inside: Mapping[str, Path], prefix: str, unsplit: Sequence[str], findings: Findings
) -> list[Source]:
    """From train/ and test/, with `prefix`; or else from the first of `unsplit`."""
    if train := inside.get(f"{prefix}train"):
        names = {name.removeprefix(prefix) for name in inside if name.startswith(prefix)}
        held = held_name(names, findings)
        sources = _within(train, TRAIN if held else EITHER)
        sources += _within(inside[prefix + held], TEST) if held else []
    else:
        sources = next((_within(inside[name]) for name in unsplit if name in inside), [])
    position = {name: index for index, name in enumerate(in_order(_names(sources)))}
    return sorted(sources, key=lambda source: position[str(source.name)])


def _is_random(source: Source) -> bool:
    return bool(re.fullmatch(r"random([\d_ -].*)?", str(source.name), re.IGNORECASE))


def _with_random_sets(
    classes: list[Source], concepts: list[Source], findings: Findings
) -> tuple[list[Source], list[Source]]:
    """TCAV's random sets are no concepts. They stand opposite a lone class or a lone concept."""
    random = [source for source in concepts if _is_random(source)]
    concepts = [source for source in concepts if source not in random]
    uses = []
    if len(_names(classes)) == 1:
        classes = classes + [Source("random", s.folder, s.side) for s in random]
        uses.append("a second class, 'random'")
    if len(_names(concepts)) == 1:
        concepts = concepts + [Source(None, s.folder, s.side) for s in random]
        uses.append("the concept's counter-examples")
    if random:
        use = f"serve as {' and as '.join(uses)}" if uses else "are not used"
        findings.notes.append(f"The random sets ({len(_names(random))} folders) {use}.")
    return classes, concepts
