"""Mistakes that a user can mend."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Names a cause and its cure in a line or two. The command line prints it and exits with 2."""


def plain(name: str) -> str:
    """A name without the differences that typing brings: letter case, spaces and underscores."""
    return " ".join(name.lower().replace("_", " ").split())


def unknown(kind: str, name: str, choices: Iterable[str], hint: str = "") -> UserError:
    """The error for a name that is not among `choices`, with the nearest ones."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(name.lower(), by_lower, n=3, cutoff=0.5)
    if near:
        advice = f"Did you mean {', '.join(by_lower[match] for match in near)}?"
    else:
        names = list(by_lower.values())
        advice = f"Choose from {', '.join(names[:12])}{', …' if len(names) > 12 else '.'}"
    return UserError(f"Unknown {kind} {name!r}. {advice} {hint}".strip())
