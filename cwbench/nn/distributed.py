"""Sums over the processes of a distributed run."""

import torch
import torch.distributed as dist
from torch import Tensor


def sum_over_ranks(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Each tensor summed over all ranks, in one exchange; unchanged in a single process."""
    if not (dist.is_available() and dist.is_initialized()):
        return tensors
    packed = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(packed)
    parts = packed.split([tensor.numel() for tensor in tensors])
    return tuple(part.view(t.shape).clone() for part, t in zip(parts, tensors, strict=True))
