"""SVG elements, the panels that hold them, and a drawing's files. Lengths are CSS pixels."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from unicodedata import east_asian_width

import vl_convert

from cwbench.leaderboard.headings import printable
from cwbench.support.files import replacing

SIZE = 12
INK, MUTED, FAINT = "#1b1f24", "#59636e", "#e6e9ed"
_FONT = {"font_family": "Liberation Sans, Arial, Helvetica, sans-serif", "font_size": SIZE}
_EMS = (
    dict.fromkeys("ijl'|", 0.222)
    | dict.fromkeys(".,:;! ftI/", 0.278)
    | dict.fromkeys("r()-", 0.333)
    | dict.fromkeys("cksvxyz", 0.5)
    | dict.fromkeys("mMW%…", 0.85)
    | {"w": 0.722}
)
_LONGEST_NAME = 36
_PNG_SCALE = 1.5
_OPTIONAL = {"display": "none", "data_optional": ""}

Point = tuple[float, float]


def element(tag: str, content: str = "", /, **attributes: object) -> str:
    """`content` is markup. An underscore in a name becomes a hyphen, and None is left out."""
    written = "".join(
        f' {name.replace("_", "-")}="{_attribute(value)}"'
        for name, value in attributes.items()
        if value is not None
    )
    return f"<{tag}{written}>{content}</{tag}>" if content else f"<{tag}{written}/>"


def text(words: str, x: float, y: float, anchor: str | None = None, **style: object) -> str:
    """`y` is the middle of the line."""
    return element("text", escape(printable(words)), x=x, y=y + 4, text_anchor=anchor, **style)


def fitted(words: str, x: float, y: float, anchor: str | None = None, **style: object) -> str:
    """Text that takes just its `width`, even where a wider font stands in for Arial."""
    fit = {"textLength": width(words), "lengthAdjust": "spacingAndGlyphs"}
    return text(words, x, y, anchor, **fit, **style)


def turned(words: str, x: float, y: float, degrees: int, anchor: str) -> str:
    return text(words, x, y, anchor, transform=f"rotate({degrees} {x:.1f} {y:.1f})")


def tooltip(words: str) -> str:
    return element("title", escape(printable(words)))


def line(points: Iterable[Point], colour: str, **style: object) -> str:
    return element("path", d=path(points), stroke=colour, fill="none", **style)


def path(points: Iterable[Point]) -> str:
    return "M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def of_methods(methods: Sequence[str], *parts: str, shown: bool = True, **style: object) -> str:
    """What the page shows only while one of `methods` is chosen."""
    by_default = {} if shown else _OPTIONAL
    return element("g", "".join(parts), data_methods=json.dumps(methods), **by_default, **style)


def width(words: str) -> float:
    """Roughly, in Arial."""
    wide = sum(east_asian_width(letter) in "WF" for letter in words)
    return SIZE * (sum(_EMS.get(c, 0.68 if c.isupper() else 0.56) for c in words) + 0.45 * wide)


def short(name: str) -> str:
    """A name that fits a figure. Its CSV has the whole of it."""
    whole, half = printable(name), _LONGEST_NAME // 2
    return whole if len(whole) <= _LONGEST_NAME else f"{whole[: half - 1]}…{whole[-half:]}"


@dataclass
class Panel:
    """A picture that is never broken up. A narrow screen puts panels one under another."""

    width: float
    height: float
    description: str
    """For those who cannot see it."""
    parts: list[str] = field(default_factory=list)
    methods: Sequence[str] = ()
    """Whose panel it is, if not everyone's."""
    optional: bool = False
    """Whether it waits, hidden, until the reader chooses one of `methods`."""
    unless: Sequence[str] = ()
    """It gives way to an optional panel when one of these methods is chosen."""

    def svg(self, **place: float) -> str:
        return element(
            "svg",
            "".join(self.parts),
            width=self.width,
            height=self.height,
            viewBox=f"0 0 {self.width:.1f} {self.height:.1f}",
            role="img",
            aria_label=self.description,
            data_methods=json.dumps(self.methods) if self.methods else None,
            data_unless=json.dumps(self.unless) if self.unless else None,
            fill=INK,
            **(_OPTIONAL if self.optional else {}),
            **_FONT,
            **place,
        )


@dataclass(frozen=True)
class Drawing:
    panels: list[Panel]
    room: float = 1000
    """The width at which a new row of panels begins."""

    def svg(self) -> str:
        parts, x, y, right, bottom = [], 0.0, 0.0, 0.0, 0.0
        for panel in (each for each in self.panels if not each.optional):
            if x and x + panel.width > self.room:
                x, y = 0, bottom
            parts.append(panel.svg(x=x, y=y))
            x += panel.width
            right, bottom = max(right, x), max(bottom, y + panel.height)
        paper = element("rect", width=right, height=bottom, fill="white")
        namespace = "http://www.w3.org/2000/svg"
        return element("svg", paper + "".join(parts), xmlns=namespace, width=right, height=bottom)

    def save(self, file: Path) -> None:
        """As .svg, .png or .pdf."""
        markup = self.svg()
        with replacing(file) as scratch:
            if file.suffix == ".png":
                scratch.write_bytes(vl_convert.svg_to_png(markup, scale=_PNG_SCALE))
            elif file.suffix == ".pdf":
                scratch.write_bytes(vl_convert.svg_to_pdf(markup))
            else:
                scratch.write_text(markup, encoding="utf-8")


def _attribute(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2f}".rstrip("0").rstrip(".")
    return escape(printable(str(value)))
