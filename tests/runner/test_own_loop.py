"""Whatever network and loader a user brings, the accuracy is the one that their own loop finds."""

import copy
import random

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, default_collate
from torchvision.ops import FrozenBatchNorm2d

import cwbench
from cwbench.api import Method, Readout

WIDTH, ROWS = 6, 90
SHAPES = [(3, 8, 8), (1, 8, 8), (4, 8, 8), (3, WIDTH, 9)]
NORMS = [nn.BatchNorm2d, nn.SyncBatchNorm, BatchNormAct2d, FrozenBatchNorm2d]
# Each form of output, and how its owner gets a class from it.
OUTPUTS = {
    "logits": (lambda z, f: z, lambda out: out.argmax(1)),
    "softmax": (lambda z, f: z.softmax(1), lambda out: out.argmax(1)),
    "tuple": (lambda z, f: (f, z), lambda out: out[1].argmax(1)),
    "dict": (lambda z, f: {"logits": z, "pooled": f}, lambda out: out["logits"].argmax(1)),
    "one logit": (lambda z, f: z.squeeze(1), lambda out: (out > 0).long()),
    "one probability": (lambda z, f: z.sigmoid(), lambda out: (out[:, 0] > 0.5).long()),
}
WRAPPERS = [
    (lambda net: net, ""),
    (nn.DataParallel, "module."),
    (lambda net: torch.compile(net, backend="eager"), "_orig_mod."),
]
NAMES = ["owl", "cat", "dog", "ant", "eel"]
# Each form of item, and how its owner gets images and classes from a batch.
ITEMS = {
    "pair": (lambda x, y: (x, y), lambda batch: batch),
    "triple": (lambda x, y: (x, y, "a.png"), lambda batch: batch[:2]),
    "dict": (lambda x, y: {"label": y, "image": x}, lambda b: (b["image"], b["label"])),
    "name": (lambda x, y: (x, NAMES[y]), lambda b: (b[0], torch.tensor([*map(NAMES.index, b[1])]))),
}


class Net(nn.Module):
    def __init__(self, channels, norm, outputs, pack):
        super().__init__()
        self.stem = nn.Conv2d(channels, 4, 1)
        self.conv, self.norm = nn.Conv2d(4, WIDTH, 3, padding=1), norm(WIDTH)
        self.act, self.fc, self.pack = nn.ReLU(), nn.Linear(WIDTH, outputs), pack

    def forward(self, x):
        features = self.act(self.norm(self.conv(self.act(self.stem(x))))).mean((2, 3))
        return self.pack(self.fc(features), features)


class Items(list):
    classes = None


class Streamed(IterableDataset):
    def __init__(self, items, rows):
        self.items, self.rows, self.classes = items, rows, items.classes

    def __iter__(self):
        return (self.items[row] for row in self.rows)


def rescaling(batch):
    def scaled(part):
        return 0.5 - part if isinstance(part, torch.Tensor) and part.ndim == 4 else part

    batch = default_collate(batch)
    if isinstance(batch, dict):
        return {key: scaled(part) for key, part in batch.items()}
    return [scaled(part) for part in batch]


LOADERS = [
    lambda items, rows: DataLoader(items, 7, sampler=SubsetRandomSampler(rows)),
    lambda items, rows: DataLoader(items, 7, sampler=rows, drop_last=True),
    lambda items, rows: DataLoader(items, batch_sampler=[rows[:9], rows[5:]]),
    lambda items, rows: DataLoader(items, 7, sampler=rows, collate_fn=rescaling),
    lambda items, rows: DataLoader(Streamed(items, rows), 7),
]


def generated(seed, results):
    """The arguments of `benchmark`, and the user's own function from a network to its accuracy."""
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    shape, output, item = pick(SHAPES), [*OUTPUTS][seed % len(OUTPUTS)], pick([*ITEMS])
    outputs = 1 if output.startswith("one") else pick([2, 3, 5])
    classes = 2 if outputs == 1 else pick([2, outputs])
    net = Net(shape[0], pick(NORMS), outputs, OUTPUTS[output][0])

    def images(count):
        return torch.randn(count, *shape) + 2 * torch.randn(count, shape[0], 1, 1)

    x, labels = images(ROWS), [row % classes for row in range(ROWS)]
    with torch.no_grad():  # So that every class is predicted for some images.
        logits = []
        with net.fc.register_forward_hook(lambda _, __, out: logits.append(out)):
            net.eval()(x)
        net.fc.bias -= logits[0].median(0).values + 1e-3
    items = Items(map(ITEMS[item][0], x, labels))
    items.classes = NAMES[: max(2, outputs)]
    loader, (wrap, prefix) = LOADERS[seed % len(LOADERS)], pick(WRAPPERS)
    train, test = loader(items, list(range(40))), loader(items, list(range(40, ROWS)))

    @torch.no_grad()
    def accuracy(model=net, predict=OUTPUTS[output][1]):
        batches = map(ITEMS[item][1], test)
        return torch.cat([predict(model(x)) == y for x, y in batches]).double().mean().item()

    concepts = {"high": images(20) + 2, "low": images(20) - 2}
    arguments = {"model": wrap(net), "layer": f"{prefix}norm", "train": train, "test": test}
    options = {"protocol": "paper", "results": results, "device": "cpu"}
    return arguments | options | {"concepts": concepts}, accuracy


class Channels(Method):
    name = "channels"

    def fit(self, train):
        assert train.x.shape[1] == WIDTH
        return Readout(torch.eye(WIDTH)[: len(train.concepts)])


@pytest.mark.parametrize("seed", range(30))
def test_an_untrained_run_has_the_users_own_accuracy(seed, tmp_path):
    arguments, accuracy = generated(seed, tmp_path)
    before = copy.deepcopy(arguments["model"].state_dict())
    (row,) = cwbench.benchmark(**arguments, methods=[Channels]).itertuples()
    assert row.top1 == pytest.approx(accuracy(), abs=1e-6)
    torch.testing.assert_close(arguments["model"].state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(30, 36))
def test_a_trained_network_reloads_with_the_accuracy_that_was_reported(seed, tmp_path):
    arguments, accuracy = generated(seed, tmp_path)
    table = cwbench.benchmark(**arguments, methods=["cw"], settings={"train.steps": 3})
    (path,) = tmp_path.glob("own/cw/*.safetensors")
    model = cwbench.load(path, backbone=arguments["model"])
    assert table.top1[0] == pytest.approx(accuracy(model, lambda out: out.argmax(1)), abs=1e-6)
