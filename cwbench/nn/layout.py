"""Maps, tokens and vectors, all seen as (n, d, h, w)."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

_MARK = "_output_channel_dim"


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


def mark_channel_dims(net: nn.Module, dims: Mapping[str, int | None]) -> None:
    """Note on the modules at these paths where their outputs have their channels."""
    for path, dim in dims.items():
        setattr(net.get_submodule(path), _MARK, dim)


def channel_dim_at(net: nn.Module, path: str, output: Tensor) -> int | None:
    """The `channel_dim` of `output`, which the module at `path` gave.

    A module that was put into a marked network has the layout of what it wraps, or the usual one.
    """
    for module in net.get_submodule(path).modules():
        if _MARK in vars(module):
            return vars(module)[_MARK]
    marked = any(_MARK in vars(module) for module in net.modules())
    return None if marked else guess_channel_dim(output.shape)


def guess_channel_dim(shape: Sequence[int]) -> int | None:
    """-1 for maps laid out (n, h, w, d), as far as the shape tells when the images are square."""
    return -1 if len(shape) == 4 and shape[1] == shape[2] != shape[3] > 1 else None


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
