"""Maps, tokens and vectors, all seen as (n, d, h, w)."""

from torch import Tensor


def as_maps(tensor: Tensor, channel_dim: int | None = None) -> Tensor:
    """View maps as (n, d, h, w), tokens (n, t, d) as (n, d, t, 1), vectors (n, d) as (n, d, 1, 1).

    `channel_dim` says where d is when it is elsewhere, such as -1 for maps (n, h, w, d).
    """
    channels = _channels(tensor, channel_dim)
    maps = tensor.movedim(channels, 1)
    return maps[(..., *[None] * (4 - maps.ndim))]


def from_maps(maps: Tensor, like: Tensor, channel_dim: int | None = None) -> Tensor:
    """Undo `as_maps(like, channel_dim)`."""
    channels = _channels(like, channel_dim)
    return maps.flatten(like.ndim - 1).movedim(1, channels)


def _channels(tensor: Tensor, channel_dim: int | None) -> int:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"Expected one tensor, got a {type(tensor).__name__}.")
    if not 2 <= tensor.ndim <= 4:
        raise ValueError(
            "Expected maps (n, d, h, w), tokens (n, t, d) or vectors (n, d), "
            f"got {tuple(tensor.shape)}."
        )
    if channel_dim is None:
        return 2 if tensor.ndim == 3 else 1
    if not 0 < abs(channel_dim) < tensor.ndim:
        raise ValueError(
            f"channel_dim={channel_dim} cannot hold the channels of {tuple(tensor.shape)}."
        )
    return channel_dim
