"""`cwbench cache`."""

from typing import Annotated

import typer
from rich.filesize import decimal

from cwbench.support import cache as store
from cwbench.support.folders import cache_folder


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete what can be made again.")] = False,
) -> None:
    """Show the cache of images, activations and trained networks, or clear it."""
    if clear:
        store.clear()
    files = store.contents()
    print(f"{cache_folder()} (CWBENCH_CACHE)")
    for kind in store.KINDS:
        sizes = [stat.st_size for path, stat in files.items() if path.parent.name == kind]
        print(f"{kind:<12}{len(sizes):>6} files{decimal(sum(sizes)):>11}")
    total = sum(stat.st_size for stat in files.values())
    print(f"{decimal(total)} of at most {decimal(store.limit())} (CWBENCH_CACHE_GB)")
    if archives := store.unpacked_archives():
        print(f"Also {decimal(sum(archives.values()))} of unpacked archives ({len(archives)})")
