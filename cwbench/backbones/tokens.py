"""Sites for a transformer's class token, and for its patch tokens."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, fx, nn

from cwbench.backbones.survey import Survey

KINDS = ("cls", "patches")
_CLASS_TOKENS = ("cls_token", "class_token", "class_embedding")
_OTHER_TOKENS = ("reg_token", "register_tokens", "dist_token", "distillation_token")


@fx.wrap
def _as_grid(patches: Tensor) -> Tensor:
    side = math.isqrt(patches.shape[1])
    return patches.mT.unflatten(2, (side, -1) if side**2 == patches.shape[1] else (-1, 1))


class Tokens(nn.Module):
    """Changes nothing, but passes the class token (n, d) through `cls`, and the patch tokens
    (n, d, h, w) through `patches`."""

    def __init__(self, class_tokens: int, leading: int) -> None:
        super().__init__()
        self.leading = leading
        self.cls = nn.Identity() if class_tokens else None
        self.patches = nn.Identity()

    def forward(self, tokens: Tensor) -> Tensor:
        patches = self.patches(_as_grid(tokens[:, self.leading :])).flatten(2).mT
        if self.cls is None:
            return torch.cat([tokens[:, : self.leading], patches], 1)
        return torch.cat([self.cls(tokens[:, 0])[:, None], tokens[:, 1 : self.leading], patches], 1)


def add_token_sites(net: nn.Module, paths: Iterable[str], seen: Survey) -> None:
    """Give a child `tokens` to each of these modules that returns a grid of patches as tokens."""

    def count(names: tuple[str, ...]) -> int:
        found = (p for key, p in net.named_parameters() if key.rpartition(".")[2] in names)
        return sum(parameter.shape[:-1].numel() for parameter in found)

    leading = count(_CLASS_TOKENS) + count(_OTHER_TOKENS)
    for path in paths:
        block, shape = net.get_submodule(path), seen.outputs[path][0] or ()
        if len(shape) != 3 or seen.channel_dims[path] is not None or shape[1] <= leading:
            continue
        patches = shape[1] - leading
        # A Sequential would run a new child as one more layer.
        free = not isinstance(block, nn.Sequential) and not hasattr(block, "tokens")
        if free and math.isqrt(patches) ** 2 == patches:
            block.tokens = Tokens(count(_CLASS_TOKENS), leading).eval()
            block.register_forward_hook(_through_tokens)


def _through_tokens(block: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    return block.get_submodule("tokens")(output)


def token_rows(net: nn.Module, path: str) -> tuple[str, slice] | None:
    """For a site of some tokens only: the path of their block, and which of its tokens they are."""
    parent, _, kind = path.rpartition(".")
    if not isinstance(tokens := net.get_submodule(parent), Tokens):
        return None
    return parent.rpartition(".")[0], slice(1) if kind == "cls" else slice(tokens.leading, None)
