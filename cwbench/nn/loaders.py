"""A network's inputs, from whatever a `DataLoader` gives."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from cwbench.nn.capture import Run, evaluating
from cwbench.nn.moments import check_batches


def inputs_from(batches: Iterable[Any], run: Run) -> Iterator[Any]:
    """The batches, less their labels if `run` does not take those. A loader's go to its device."""
    check_batches(batches)
    weight = next(run.parameters(), None) if isinstance(run, nn.Module) else None
    rest = iter(batches)
    first = list(islice(rest, 1))
    labelled = bool(first) and isinstance(first[0], list | tuple | Mapping)
    labelled = labelled and isinstance(batches, DataLoader) and not _takes(run, first[0])
    for batch in chain(first, rest):
        inputs = _images_in(batch) if labelled else batch
        movable = isinstance(batches, DataLoader) and isinstance(inputs, Tensor)
        yield inputs.to(weight.device) if movable and weight is not None else inputs


def _takes(run: Run, batch: Any) -> bool:
    try:
        with evaluating(run), torch.no_grad():
            run(batch)
    except Exception:  # A network may refuse a list or a dict in any way.
        return False
    return True


def _images_in(batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        return batch[0]
    found = [value for value in batch.values() if isinstance(value, Tensor) and value.ndim == 4]
    if len(found) != 1:
        raise ValueError(
            f"Cannot tell which of {list(batch)} is the input: pass (b[key] for b in loader)."
        )
    return found[0]
