"""`cwbench check`."""

from typing import Annotated

import typer

from cwbench.cli.run import Settings


def check(
    method: Annotated[str, typer.Argument(help="A name, or ./mine.py:Class.")],
    settings: Settings = None,
) -> None:
    """Try a method on a tiny task, in seconds, and say what to fix."""
    from cwbench.plugins.settings import parse_assignments
    from cwbench.runner.trial import trial

    for passed in trial(method, parse_assignments(settings or [])):
        print(f"ok  {passed}", flush=True)
    print(f"{method} passed. Next: cwbench run --method {method} --task shapes")
