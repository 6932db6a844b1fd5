"""From `--weights` to tensors: a file, a folder, a hub id or a publisher's checkpoint."""

import json
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from cwbench.backbones.architectures import TORCHVISION, family
from cwbench.backbones.checkpoints import State, read_tensors
from cwbench.support.errors import UserError
from cwbench.support.folders import cache_folder

PLACES365 = "places365"
PLACES365_URL = "http://places2.csail.mit.edu/models_places365"
_PLACES365_BACKBONES = ("alexnet", "resnet18", "resnet50", "densenet161")
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".tar", ".bin", ".ckpt")


@dataclass
class Weights:
    label: str
    state: State
    config: dict[str, Any] = field(default_factory=dict)
    """Any of `mean`, `std`, `crop_pct` and `architecture`, where the publisher states them."""


def find_weights(spec: str, backbone: str) -> Weights:
    if spec.lower() == PLACES365:
        return _places365(backbone)
    if spec.lower() == TORCHVISION:
        return _torchvision(backbone)
    path = Path(spec).expanduser()
    if path.is_file():
        return Weights(path.name, read_tensors(path))
    if path.is_dir():
        return _repository(path.resolve().name, lambda name: next(path.glob(name), None))
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", spec) and path.suffix.lower() not in _FILE_SUFFIXES:
        return _repository(spec, partial(_hub_file, spec))
    raise UserError(
        f"No weights at {path.absolute()}. Give a file, a hub id such as timm/resnet18.a1_in1k, "
        f"{PLACES365} or none."
    )


def _repository(label: str, find: Callable[[str], Path | None]) -> Weights:
    """A model as timm or transformers publishes it."""

    def read_json(name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes())) if (path := find(name)) else {}
        except (ValueError, TypeError) as error:
            raise UserError(f"{name} of {label} is damaged ({error}). Get it again.") from error

    file = find("model.safetensors") or find("pytorch_model.bin")
    if file is None:
        raise UserError(f"{label} has no model.safetensors or pytorch_model.bin. Name a file.")
    config = read_json("config.json")
    if "model_type" in config:
        if config["model_type"] not in ("resnet", "vit") or config.get("downsample_in_bottleneck"):
            raise UserError(
                f"{label} is in the transformers layout, of which only ResNet v1.5 and ViT are "
                "read. Use timm's copy, or load it yourself with --backbone ./net.py:build."
            )
        processor = read_json("preprocessor_config.json")
        config = {key: processor.get(f"image_{key}") for key in ("mean", "std")}
        config["crop_pct"] = processor.get("crop_pct")
    return Weights(label, read_tensors(file), config | config.get("pretrained_cfg", {}))


def _hub_file(repository: str, name: str) -> Path | None:
    """None if the repository has no such file. The network is asked only about what is new."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        if cached := hub.try_to_load_from_cache(repository, name):
            return Path(cached) if isinstance(cached, str) else None
        return Path(hub.hf_hub_download(repository, name))
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"{repository} is neither a file here nor a model that the hub lets you read. "
            "Check the spelling, or log in if it is private."
        ) from error
    except Exception as error:  # Its transport errors share no base class across versions.
        missing = isinstance(error, errors.EntryNotFoundError)
        if missing and not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        raise UserError(
            f"Cannot get {repository} from the model hub ({type(error).__name__}). "
            "Check the network and the id, or give --weights a file."
        ) from error


def _places365(backbone: str) -> Weights:
    from cwbench.data.fetching import Unavailable, fetch

    if family(backbone) not in _PLACES365_BACKBONES:
        raise UserError(
            f"Places365 publishes no PyTorch weights for {backbone}, only for "
            f"{', '.join(_PLACES365_BACKBONES)}. Give --weights a file or a hub id."
        )
    url = f"{PLACES365_URL}/{family(backbone)}_places365.pth.tar"
    # No checksums are published for these; the record holds the digest of what was loaded.
    try:
        file = fetch(url, None, cache_folder() / "weights")
    except Unavailable as error:
        raise UserError(
            f"{error}\nThat host is often down. Any copy of the file will do: put it there by "
            "hand, under that name, and repeat the command."
        ) from None
    return Weights(PLACES365, read_tensors(file), {"crop_pct": 224 / 256})


def _torchvision(backbone: str) -> Weights:
    from torchvision import models

    if backbone not in models.list_models(models):
        raise UserError(f"torchvision has no weights for {backbone}. Give a file or a hub id.")
    default = models.get_model_weights(backbone)["DEFAULT"]
    try:
        with redirect_stdout(sys.stderr):
            state = default.get_state_dict(check_hash=True, weights_only=True, map_location="cpu")
    except Exception as error:
        raise UserError(
            f"Cannot get {default.url} ({type(error).__name__}). "
            "Check the network, or give --weights a file."
        ) from error
    transform = default.transforms()
    ratio = transform.crop_size[0] / transform.resize_size[0]
    config = {"mean": transform.mean, "std": transform.std, "crop_pct": ratio}
    return Weights(TORCHVISION, dict(state), config)
