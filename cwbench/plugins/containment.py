"""Running a plugin so that the next one finds the process as it was."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from cwbench.support.exits import exits_as_errors


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """An exit becomes an error, and the global settings that change others' numbers come back."""
    dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
    with (
        contextlib.chdir(Path.cwd()),
        contextlib.redirect_stdout(sys.stdout),
        torch.set_grad_enabled(torch.is_grad_enabled()),
    ):
        try:
            with exits_as_errors():
                yield
        finally:
            torch.set_default_dtype(dtype)
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
