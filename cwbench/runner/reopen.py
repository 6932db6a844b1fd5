"""A finished run, rebuilt from its record."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from torch import nn

from cwbench.api import ConceptMethod, ConceptModel, IntrinsicMethod, Splits, Task
from cwbench.backbones import Backbone, load_backbone
from cwbench.backbones.architectures import RANDOM, family
from cwbench.backbones.loading import OWN
from cwbench.backbones.weights import PLACES365
from cwbench.data.streams import Stream
from cwbench.plugins.code import names_code, source_digest
from cwbench.plugins.registry import METHODS, TASKS
from cwbench.plugins.settings import configure
from cwbench.records import Record
from cwbench.runner import checkpoint as checkpoints
from cwbench.runner.examples import choose_concepts, choose_examples
from cwbench.runner.fitting import Fitted, Fitter
from cwbench.runner.space import Space
from cwbench.runner.training_data import ConceptData
from cwbench.runner.workbench import Workbench
from cwbench.support.errors import UserError
from cwbench.support.files import digest
from cwbench.support.folders import cache_folder, data_folder
from cwbench.training import devices
from cwbench.training.budget import Budget
from cwbench.training.trainer import BudgetTrainer

_BATCH_SIZE = 32


@dataclass(frozen=True)
class Given:
    """What the user names again, spelled as for `cwbench run`. A record never chooses code."""

    task: str | None = None
    method: str | None = None
    backbone: str | None = None
    weights: str | None = None
    device: str = "auto"
    train: bool = False
    """Whether a network that is neither in a checkpoint nor in the cache may be trained again."""


def reopen(
    record: Record,
    data: Path | None = None,
    checkpoint: Path | None = None,
    given: Given = Given(),
) -> Fitted:
    """The run's network and readout. A post-hoc method is fitted again, with the run's seed.

    `checkpoint` is where the run would have left one. Nothing is fetched that `given` does not
    name, and a run whose data, weights or method source have changed is refused.
    """
    if not (record.hashes.data and record.hashes.weights and record.hashes.method):
        raise UserError("The record lacks its hashes, so the run cannot be rebuilt. Run it again.")
    method_name = _named(given.method, record.origin or record.method, "--method")
    backbone_name = _named(given.backbone, record.setup.backbone, "--backbone")
    kind = METHODS.load(method_name)
    _require_same("hashes.method", record.hashes.method, source_digest(kind), "the method's source")
    method = configure(kind, record.settings)
    saved = checkpoint if isinstance(method, IntrinsicMethod) else None
    saved = saved if saved and saved.is_file() else None

    bench = _workbench(record, data, backbone_name, given, trains=given.train and not saved)
    devices.prepare(bench.device)
    if saved is None:
        what = "the network, whose pretraining differs between machines"
        _require_same("hashes.pretrained", record.hashes.pretrained, bench.pretrained_digest, what)
        return Fitter(bench).fit(method, record.seed)
    loaded = checkpoints.load(saved, backbone=backbone_name, method=method_name)
    return _restored(record, bench, method, loaded)


def _named(given: str | None, recorded: str, option: str) -> str:
    if given is None and names_code(recorded):
        raise UserError(
            f"The run was made with {recorded}, and a record never chooses code to run. "
            f"Name it again with {option}."
        )
    return given or recorded


def _require_same(field: str, recorded: object, found: object, what: str) -> None:
    if recorded != found:
        raise UserError(
            f"Since the run, there is a change in {what}: {field} was {recorded}, and is now "
            f"{found}. Use what the run used, or make a new run."
        )


def _workbench(
    record: Record, data: Path | None, backbone_name: str, given: Given, trains: bool
) -> Workbench:
    setup, device = record.setup, devices.resolve_device(given.device)
    task = _task(record, given.task)
    splits = _splits(task, data)
    budget = configure(Budget, {**splits.budget, **setup.budget})
    concepts = choose_concepts(setup.concepts, splits, {})
    examples = choose_examples(splits, concepts, budget.examples, setup.split == "validation")
    _require_same("hashes.data", record.hashes.data, examples.digest, "the data")
    backbone = _backbone(backbone_name, setup.weights, given.weights, len(splits.classes))
    balanced = "balanced_accuracy" in task.main_metrics
    bench = (Workbench if trains else _Untraining)(
        splits,
        examples,
        backbone,
        setup.layer,
        budget.for_images(len(examples.main_train.rows)),
        record.protocol,
        balanced,
        device,
        _BATCH_SIZE,
    )
    _require_same("hashes.weights", record.hashes.weights, bench.weights_digest, "the weights")
    if setup.layer not in dict(backbone.net.named_modules(remove_duplicate=False)):
        raise UserError(f"{backbone.name} has no module {setup.layer}. Is the record damaged?")
    return bench


def _task(record: Record, given: str | None) -> Task:
    name = _named(given, record.task, "--task")
    try:
        kind = TASKS.load(name)
    except UserError:
        if given:
            raise
        raise UserError(f"The task {name} is not installed. Name its file with --task.") from None
    return configure(kind, record.setup.task_settings)


def _splits(task: Task, data: Path | None) -> Splits:
    """Not through `load_splits`, which would offer a download."""
    try:
        return task.load(data_folder(task.name, data))
    except PermissionError as error:
        raise UserError(f"No permission to use {error.filename}.") from None
    except UserError as error:
        raise UserError(f"{error}\nPoint --data at the data of the run.") from None


def _backbone(name: str, recorded: str, given: str | None, classes: int) -> Backbone:
    if given is None and not _at_hand(recorded, name):
        raise UserError(
            f"The run's weights, {recorded}, were not found on this machine. "
            "Name them with --weights, which also fetches published ones."
        )
    return load_backbone(name, given or (None if recorded == OWN else recorded), classes)


def _at_hand(weights: str, backbone: str) -> bool:
    if weights == PLACES365:
        return any((cache_folder() / "weights").glob(f"*{family(backbone)}_places365.pth.tar"))
    if weights in (RANDOM, OWN) or Path(weights).is_file():
        return True
    try:
        files = ("model.safetensors", "pytorch_model.bin")
        return any(isinstance(try_to_load_from_cache(weights, name), str) for name in files)
    except HFValidationError:
        return False


def _restored(
    record: Record, bench: Workbench, method: ConceptMethod, loaded: checkpoints.TrainedModel
) -> Fitted:
    for field, found in (("layer", loaded.site), ("concepts", loaded.concepts)):
        _require_same(f"setup.{field}", getattr(record.setup, field), found, "the checkpoint")
    front, back = loaded.to(bench.device).net.children()
    bench.front, bench.pretrained_digest = front, record.hashes.pretrained
    model = ConceptModel(back, loaded.layer.removeprefix("back."), loaded.readout).eval()
    space = Space(bench, model, digest(bench.key, record.run_id), record.counts, shared=False)
    return Fitted(Fitter(bench), method, ConceptData(bench, record.seed), space, model.readout)


def _refuse_training(*_: object) -> NoReturn:
    raise UserError(
        "The run's trained network is neither beside its record nor in the cache. "
        "Add --train to train it again, which takes about as long as the run did."
    )


class _Untraining(Workbench):
    """Takes what the cache has. It trains nothing, and reads only the images that are asked for."""

    def trained(
        self,
        identity: object,
        seed: int,
        label: str,
        build: Callable[[nn.Module], ConceptModel],
        adapt: Callable[[nn.Module, BudgetTrainer], ConceptModel],
    ) -> tuple[ConceptModel, str, dict[str, int]]:
        return super().trained(identity, seed, label, build, _refuse_training)

    def _once(self, what: str, module: nn.Module, fit: Callable[[], None]) -> None:
        super()._once(what, module, _refuse_training)

    def _cached(self, label: str, pixels: Stream) -> Stream:
        inputs = self.fronted(pixels)
        return inputs if (found := inputs.already_cached()) is None else found
