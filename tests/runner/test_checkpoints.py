import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import cwbench
from cwbench.api import UserError

DAMAGE = {
    "truncated": lambda content: content[:1000],
    "zeroed": lambda content: content[:-200] + bytes(200),
}


@pytest.fixture
def net():
    torch.manual_seed(0)
    body = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*body, nn.Linear(4, 2))


@pytest.fixture
def benchmark(net, tmp_path):
    def call(labels=(0, 1), **options):
        a, b, train, test = torch.randn(4, 20, 3, 4, 4, generator=torch.Generator().manual_seed(0))
        y = torch.tensor(labels).repeat(10)
        options = {"methods": ["cw"], "settings": {"train.steps": 2}, "results": tmp_path} | options
        data = {"a": a, "b": b}, TensorDataset(train, y), TensorDataset(test, y)
        return cwbench.benchmark(net, "1", *data, **options)

    return call


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_refused_and_a_rerun_mends_it(damage, benchmark, net, tmp_path):
    benchmark()
    (path,) = tmp_path.glob("own/cw/*.safetensors")
    whole = path.read_bytes()
    path.write_bytes(DAMAGE[damage](whole))
    with pytest.raises(UserError, match=path.name):
        cwbench.load(path, backbone=net)
    benchmark()
    assert path.read_bytes() == whole
    (tmp_path / "ordinary").touch()
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


@pytest.mark.parametrize(
    ("labels", "protocol", "outputs"),
    [((0, 1), "paper", 5), ((1, 3), "fair", 5), ((0, 1), "fair", 2), ((0, 6), "paper", 7)],
)
def test_a_head_is_kept_where_the_labels_point_into_it(
    labels, protocol, outputs, benchmark, net, tmp_path, capsys
):
    net[4] = nn.Linear(4, 5)
    benchmark(labels, protocol=protocol)
    assert ("a head is fitted" in capsys.readouterr().err) == (outputs != 5)
    (path,) = tmp_path.glob("own/cw/*.safetensors")
    assert cwbench.load(path, backbone=net)(torch.ones(1, 3, 4, 4)).shape == (1, outputs)


def test_a_failure_is_raised_after_the_other_methods_have_finished(benchmark, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from cwbench.api import Method\n"
        "class Mine(Method):\n    name = 'mine'\n    def fit(self, train): raise SystemExit"
    )
    with pytest.raises(UserError, match=r"mine\.py:4 tried to end the program"):
        benchmark(methods=[f"{tmp_path}/mine.py:Mine", "random"])
    assert list(tmp_path.glob("own/random/*.json"))
