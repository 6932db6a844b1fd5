"""What a record names, and what its reader must name again. A record never chooses code."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from cwbench.api import Task
from cwbench.backbones.architectures import RANDOM, family
from cwbench.backbones.loading import OWN
from cwbench.backbones.weights import PLACES365
from cwbench.plugins.code import names_code
from cwbench.plugins.registry import TASKS
from cwbench.plugins.settings import configure
from cwbench.records import Record
from cwbench.support.errors import UserError
from cwbench.support.folders import cache_folder


@dataclass(frozen=True)
class Given:
    """What the user names again, spelled as for `cwbench run`."""

    task: str | None = None
    method: str | None = None
    backbone: str | None = None
    weights: str | None = None
    device: str = "auto"
    train: bool = False
    """Whether a network that is neither in a checkpoint nor in the cache may be trained again."""


def named(given: str | None, recorded: str, option: str) -> str:
    if not given and names_code(recorded):
        raise UserError(
            f"The run was made with {recorded}, and a record never chooses code to run. "
            f"Name it again with {option}."
        )
    return given or recorded


def recorded_task(record: Record, given: str | None) -> Task:
    """`given` is the user's own task: the run's, or else the base that the run's derives from."""
    settings = dict(record.setup.task_settings)
    if isinstance(base := settings.get("base"), str) and names_code(base):
        settings["base"], given = named(given, base, "--task"), None
    name = named(given, record.task, "--task")
    try:
        kind = TASKS.load(name)
    except UserError:
        if given:
            raise
        raise UserError(f"The task {name} is not installed. Name its file with --task.") from None
    return configure(kind, settings)


def require_hashes(record: Record) -> None:
    if not (record.hashes.data and record.hashes.weights and record.hashes.method):
        raise UserError("The record lacks its hashes, so the run cannot be rebuilt. Run it again.")


def require_same(field: str, recorded: object, found: object, what: str) -> None:
    if recorded != found:
        raise UserError(
            f"Since the run, there is a change in {what}: {field} was {recorded}, and is now "
            f"{found}. Use what the run used, or make a new run."
        )


def at_hand(weights: str, backbone: str) -> bool:
    """Whether these weights load without anything being fetched."""
    if weights == PLACES365:
        return any((cache_folder() / "weights").glob(f"*{family(backbone)}_places365.pth.tar"))
    if weights in (RANDOM, OWN) or Path(weights).is_file():
        return True
    try:
        files = ("model.safetensors", "pytorch_model.bin")
        return any(isinstance(try_to_load_from_cache(weights, name), str) for name in files)
    except HFValidationError:
        return False


def weights_not_found(recorded: str) -> UserError:
    return UserError(
        f"The run's weights, {recorded}, were not found on this machine. "
        "Name them with --weights, which also fetches published ones."
    )
