"""A finished run, rebuilt from its record. A record never chooses code to run or files to fetch."""

from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from cwbench.api import ConceptMethod, ConceptModel, IntrinsicMethod, Splits, Task
from cwbench.api.plugin import declared_version
from cwbench.api.readout import as_readout
from cwbench.backbones.architectures import PAPER_WEIGHTS, RANDOM, family
from cwbench.backbones.loading import OWN
from cwbench.backbones.weights import PLACES365
from cwbench.data.downloads import load_splits
from cwbench.engine import checkpoint as checkpoints
from cwbench.engine.evaluation import Evaluation
from cwbench.engine.fit import Fit, fit
from cwbench.engine.identity import weights_digest
from cwbench.engine.networks import Trained
from cwbench.engine.prefix import FrozenPrefix
from cwbench.engine.site import Site, load
from cwbench.engine.spec import RunSpec
from cwbench.engine.training import MethodData
from cwbench.plugins.code import names_code
from cwbench.plugins.hashing import source_digest, syntax_digest
from cwbench.plugins.registry import METHODS, TASKS
from cwbench.plugins.settings import configure
from cwbench.records import RECIPE, Record, Setup
from cwbench.runner.run import setup_of
from cwbench.support.errors import UserError
from cwbench.support.files import digest
from cwbench.support.folders import cache_folder
from cwbench.training import devices
from cwbench.training.budget import Budget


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


_NOTHING = Given()


def reopen(
    record: Record,
    data: Path | None = None,
    checkpoint: Path | None = None,
    given: Given = _NOTHING,
) -> Evaluation:
    """The run's network and readout. A post-hoc method is fitted again, with the run's seed.

    `checkpoint` is where the run would have left one.
    """
    method = method_of(record, given)
    saved = isinstance(method, IntrinsicMethod) and checkpoint and checkpoint.is_file()
    if record.recipe != RECIPE and not saved:
        raise UserError(
            f"The run was made with recipe {record.recipe} and has no checkpoint. This cwbench "
            f"trains with recipe {RECIPE}, and would rebuild another network. Run it again."
        )
    # A built-in method goes on loading its checkpoints, whatever its version.
    if record.origin or not saved:
        require_same_method(record, method)
    site = site_of(record, data, given)
    site.networks.may_train = given.train and not saved
    devices.prepare(site.networks.reader.device)
    with devices.in_float32():
        if not (checkpoint and saved):
            return Evaluation(fit(site.training, method, record.seed), site)
        backbone = given.backbone or checkpoints.pinned_backbone(record)
        loaded = checkpoints.load(checkpoint, backbone=backbone, method=given.method)
        return Evaluation(_restored(record, site, method, loaded), site)


def method_of(record: Record, given: Given) -> ConceptMethod:
    if not (record.hashes.data and record.hashes.weights and record.hashes.method):
        raise UserError("The record lacks its hashes, so the run cannot be rebuilt. Run it again.")
    name = _named(given.method, record.origin or record.method, "--method")
    return configure(METHODS.load(name), record.settings)


def require_same_method(record: Record, method: ConceptMethod) -> None:
    kind = type(method)
    if record.hashes.code != syntax_digest(kind):
        today = (record.method_version and declared_version(kind)) or source_digest(kind)
        _require_same("hashes.method", record.method_identity, today, "the method's source")


def site_of(record: Record, data: Path | None, given: Given, fetch: bool = False) -> Site:
    """Refuses data or weights that have changed. With `fetch`, the task's own may be fetched."""
    if (record.task, record.task_origin or "", record.setup.draw) == ("planted", "", None):
        raise UserError(
            "The run has the fainter artefacts of release 2, which this cwbench does not draw. "
            "Rebuild it with release 2, or run it again."
        )
    setup, task = record.setup, _task(record, given.task)
    backbone = _named(given.backbone, setup.backbone, "--backbone")
    try:
        splits = load_splits(task, data, offer=fetch)
    except UserError as error:
        raise UserError(f"{error}\nPoint --data at the data of the run.") from None
    may_fetch = fetch and (given.backbone is not None or backbone == task.backbone)
    spec = RunSpec(
        task,
        data,
        backbone,
        given.weights or _weights(setup, backbone, splits, may_fetch),
        f".{setup.layer}",
        tuple(setup.concepts),
        replace(record.rules, crop_ratio=setup.crop_ratio),
        configure(Budget, {"clip": None} | setup.budget),
        setup.split == "validation",
        given.device,
        record.batch_size or RunSpec.batch_size,
        former=record.hashes.annotations is None,
    )
    site = load(spec, splits)
    _require_same("hashes.data", record.hashes.data, site.hashes.data, "the data")
    if record.conditions()["annotations"]:
        what = "the examples' classes, shortcuts or pairs"
        _require_same(
            "hashes.annotations", record.hashes.annotations, site.hashes.annotations, what
        )
    if not spec.weights and site.spec.weights != setup.weights:
        raise _weights_not_found(setup.weights)
    _require_same(
        "setup.preprocessing",
        setup.preprocessing,
        setup_of(site).preprocessing,
        "the preprocessing",
    )
    found, network = site.hashes.weights, site.networks.cut.backbone
    if record.recipe == 1 and network.former_digest:
        found = weights_digest(replace(network, digest=network.former_digest), site.spec.budget)
    _require_same("hashes.weights", record.hashes.weights, found, "the weights")
    return site


def _task(record: Record, given: str | None) -> Task:
    """`given` is the user's own task: the run's, or else the base and artefacts that it names."""
    settings = dict(record.setup.task_settings)
    if own := [key for key in ("base", "artefacts") if names_code(str(settings.get(key)))]:
        again, given = iter((given or "").split(",")), None
        for key in own:
            settings[key] = ",".join(
                _named(next(again, None), name, "--task") if names_code(name) else name
                for name in map(str.strip, str(settings[key]).split(","))
            )
    name = _named(given, record.task, "--task")
    try:
        kind = TASKS.load(name)
    except UserError:
        if given:
            raise
        raise UserError(f"The task {name} is not installed. Name its file with --task.") from None
    # A default must not pass for something that the user asked for.
    defaults = {key: field.default for key, field in kind.model_fields.items()}
    return configure(kind, {k: v for k, v in settings.items() if (k, v) not in defaults.items()})


def _weights(setup: Setup, backbone: str, splits: Splits, may_fetch: bool) -> str | None:
    """None: the task's own choice."""
    recorded, pinned = setup.weights, f"{setup.weights}@{setup.revision}"
    if recorded == setup.backbone != backbone:
        return None  # The model that the user has named again brings its own.
    usual = may_fetch and recorded in (backbone, PAPER_WEIGHTS.get(backbone))
    if setup.revision and (usual or _at_hand(pinned, backbone)):
        return pinned
    shipped = Path(splits.weights.get(backbone.lower(), ""))
    if shipped.name == recorded and shipped.is_file():
        return str(shipped)
    if _at_hand(recorded, backbone):
        return None if recorded == OWN else recorded
    if not may_fetch:
        raise _weights_not_found(pinned if setup.revision else recorded)
    return None


def _restored(
    record: Record, site: Site, method: ConceptMethod, loaded: checkpoints.TrainedModel
) -> Fit:
    for field, found in (("layer", loaded.site), ("concepts", loaded.concepts)):
        _require_same(f"setup.{field}", getattr(record.setup, field), found, "the checkpoint")
    networks, device = site.networks, site.networks.reader.device
    whole = loaded.to(device).net
    prefix, suffix = whole.get_submodule("front.1"), whole.get_submodule("back")
    networks.prefix = FrozenPrefix(networks.cut, prefix, device, fills_cache=False)
    model = ConceptModel(suffix, loaded.layer.removeprefix("back."), loaded.readout).eval()
    observed = {"network": "trained", "supervision": "labels"}
    network = Trained(model, digest(networks.prefix.key, record.run_id), record.counts, observed)
    data = MethodData(site.training, record.seed)
    return Fit(method, site.training, data, network, [as_readout(model.readout)], observed)


def _named(given: str | None, recorded: str, option: str) -> str:
    if not given and names_code(recorded):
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


def _at_hand(weights: str, backbone: str) -> bool:
    """Whether these weights load without anything being fetched."""
    if weights == PLACES365:
        return any((cache_folder() / "weights").glob(f"*{family(backbone)}_places365.pth.tar"))
    if weights in (RANDOM, OWN) or Path(weights).is_file():
        return True
    try:
        files = ("model.safetensors", "pytorch_model.bin")
        repository, _, revision = weights.partition("@")
        found = (try_to_load_from_cache(repository, f, revision=revision or None) for f in files)
        return any(isinstance(path, str) for path in found)
    except HFValidationError:
        return False


def _weights_not_found(recorded: str) -> UserError:
    return UserError(
        f"The run's weights, {recorded}, were not found on this machine. "
        "Name them with --weights, which also fetches published ones."
    )
