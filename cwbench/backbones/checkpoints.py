"""Reading the tensors of a weights file, without running anything in it."""

import argparse
import pickle
import tarfile
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cwbench.support.errors import UserError

State = dict[str, Tensor]

_STATE_KEYS = ("state_dict", "model_state_dict", "model", "net")


def read_tensors(path: Path) -> State:
    try:
        content = _read(path)
    except OSError as error:
        if error.filename is None:  # PyTorch reports some truncated archives as an OSError.
            raise _damaged(path) from error
        raise UserError(f"Cannot read the weights {path}: {error.strerror}.") from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        if isinstance(error, pickle.UnpicklingError) and "Unsupported global" in str(error):
            raise UserError(
                f"{path} is damaged or holds Python objects, which are not safe to load. "
                "Save the tensors alone: torch.save(net.state_dict(), path)."
            ) from error
        raise _damaged(path) from error
    if isinstance(content, Mapping):
        nested = (content[key] for key in _STATE_KEYS if isinstance(content.get(key), Mapping))
        content = next(nested, content)
        if content and all(isinstance(value, Tensor) for value in content.values()):
            return {str(key): value for key, value in content.items()}
    raise UserError(
        f"{path} holds no state dict, at its top or under {', '.join(_STATE_KEYS)}. "
        "Save one with torch.save(net.state_dict(), path)."
    )


def _read(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        return safetensors.torch.load_file(path)
    with torch.serialization.safe_globals(_plain_data()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # The Places365 checkpoints come from Python 2, whose strings may hold any bytes.
        return torch.load(path, map_location="cpu", weights_only=True, encoding="latin1")


def _plain_data() -> list[Any]:
    """What training scripts save beside the tensors: their arguments, and scores from NumPy."""
    scalar = np.float64(0).__reduce__()[0]
    names = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    dtypes = [type(np.dtype(name)) for name in ("float32", "float64", "int64")]
    return [argparse.Namespace, np.dtype, *names, *dtypes]


def _damaged(path: Path) -> UserError:
    """Archives that are whole are told by their members' names. Nothing in them is read."""
    with suppress(tarfile.TarError, OSError, EOFError), tarfile.open(path) as archive:
        if {"pickle", "storages", "tensors"} <= set(names := archive.getnames()):
            return UserError(
                f"{path} is in the tar format of PyTorch's first releases, which can be read only "
                "by running the code in it. If you trust it, save it anew: "
                "torch.save(torch.load(OLD, weights_only=False), NEW)."
            )
        if names:
            return UserError(f"{path} is a tar archive. Unpack it, and name the weights inside.")
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as zipped:
        if any(name.endswith("/constants.pkl") for name in zipped.namelist()):
            return UserError(
                f"{path} is a TorchScript program. If you trust it, save its tensors: "
                "torch.save(torch.jit.load(OLD).state_dict(), NEW)."
            )
    return UserError(
        f"{path} is truncated, or is neither a safetensors nor a PyTorch file. "
        "Delete it and get it again."
    )
