"""BatchNorm statistics that fit the network as it runs in eval mode."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from cwbench.nn.capture import evaluating
from cwbench.nn.loaders import inputs_from


@torch.no_grad()
def recalibrate_batchnorm(net: nn.Module, batches: Iterable[Any], most: int | None = 100) -> None:
    """Average each BatchNorm's statistics anew over `most` batches, with all else in eval mode.

    `batches` are shuffled inputs of `net`, or a `DataLoader`. After an error nothing has changed.
    """
    norms = {m: m.momentum for m in net.modules() if isinstance(m, _BatchNorm)}
    before = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
    seen = 0
    try:
        with evaluating(net):
            for seen, inputs in enumerate(islice(inputs_from(batches, net), most), 1):
                # No reset: a subclass that is frozen would be left without its statistics.
                for norm in norms:
                    norm.train()
                    norm.momentum = 1 / seen
                net(inputs)
        if not seen:
            raise ValueError("There are no batches to calibrate on.")
    except BaseException:
        for buffer, value in before:
            buffer.copy_(value)
        raise
    finally:
        for norm, momentum in norms.items():
            norm.momentum = momentum
