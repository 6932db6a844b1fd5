"""The `cwbench` command. Each subcommand imports what it needs, so that `--help` stays quick."""

import errno
import faulthandler
import signal
import sys
from contextlib import suppress

import typer

from cwbench.cli import data
from cwbench.cli.audit import audit
from cwbench.cli.cache import cache
from cwbench.cli.check import check
from cwbench.cli.compare import compare
from cwbench.cli.explain import explain
from cwbench.cli.leaderboard import leaderboard
from cwbench.cli.listing import list_
from cwbench.cli.report import report
from cwbench.cli.run import run
from cwbench.cli.suite import suite
from cwbench.cli.sweep import sweep
from cwbench.cli.verify import verify
from cwbench.support.allocator import reuse_large_blocks
from cwbench.support.console import say
from cwbench.support.errors import UserError
from cwbench.support.exits import exits_as_errors, private_stdout
from cwbench.support.files import NO_ROOM

app = typer.Typer(
    help="To find a concept in an image network, should you probe it afterwards or build it in?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    run,
    audit,
    suite,
    leaderboard,
    list_,
    check,
    compare,
    verify,
    sweep,
    report,
    explain,
    cache,
):
    app.command(command.__name__.rstrip("_"))(command)
app.add_typer(data.app, name="data")
for registered in (*app.registered_commands, *data.app.registered_commands):
    assert registered.callback is not None
    registered.callback = exits_as_errors()(registered.callback)


def main() -> None:
    # Unwind on `kill` as on Ctrl-C, so that scratch files are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with suppress(OSError, RuntimeError):  # There is no real stderr.
        faulthandler.enable(all_threads=False)  # A crash in C then names the plugin's line.
    reuse_large_blocks()
    try:
        with private_stdout():
            app()
    except UserError as error:
        say(f"Error: {error}", style="red")
        sys.exit(2)
    except OSError as error:
        if error.errno == errno.EPIPE:  # As under `| head`.
            sys.exit(1)
        if error.errno not in NO_ROOM:
            raise
        say(f"Error: Cannot write {error.filename or 'the output'}: {error.strerror}.", style="red")
        sys.exit(2)
