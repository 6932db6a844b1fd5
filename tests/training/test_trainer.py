import copy
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

from cwbench.api import ImageTensors
from cwbench.data.streams import Stream
from cwbench.nn import ConceptWhitening
from cwbench.records import read_records
from cwbench.support import cache
from cwbench.support.errors import UserError
from cwbench.training import trainer as training
from cwbench.training.budget import Budget
from cwbench.training.head import fit_linear
from cwbench.training.trainer import BudgetTrainer, Objective


@pytest.fixture
def objective():
    torch.manual_seed(0)
    labels = torch.randint(3, [400])
    pixels = torch.randn(400, 3, 2, 2) + torch.eye(3)[labels][..., None, None]
    return Objective(
        Stream.of([ImageTensors(pixels)], 2, "pixels", torch.device("cpu"), 64), labels
    )


def trainer(objective, **budget):
    return BudgetTrainer(
        objective, Budget(**{"steps": 30, "batch_size": 8} | budget), 0, "test", "Test"
    )


def network(*middle):
    return nn.Sequential(
        nn.Conv2d(3, 16, 1, bias=False), *middle, nn.BatchNorm2d(16), nn.Flatten(), nn.Linear(64, 3)
    )


def test_an_interrupted_run_resumes_to_the_same_network(fit, monkeypatch, tmp_path, capsys):
    expected = fit("cw", seed=5).read()[0]
    monkeypatch.setenv("CWBENCH_CACHE", str(tmp_path / "cache"))
    fit("random")  # Pretrains.
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    rate = BudgetTrainer._learning_rate

    def dying(self, step):
        if step == 8:
            raise KeyboardInterrupt
        return rate(self, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BudgetTrainer, "_learning_rate", dying)
        fit("cw", seed=5)
    assert np.array_equal(fit("cw", seed=5).read()[0], expected)
    assert "resuming after step 7 of 12" in capsys.readouterr().err
    assert not [path for path in cache.contents() if "unfinished" in path.name]


def test_the_budget_is_spent_once(objective):
    once, net = trainer(objective), network()
    once.train(net)
    with pytest.raises(UserError, match="only once"):
        once.train(net)


def test_divergence_is_an_error_and_not_a_result(objective):
    with pytest.raises(UserError, match="diverged"):
        trainer(objective, learning_rate=1e30).train(network())


@pytest.mark.parametrize("clip", [0.01, 0.1])
def test_a_clipped_step_is_as_long_as_the_rate_times_the_limit(objective, clip):
    net = nn.Sequential(nn.Flatten(), nn.Linear(12, 3))
    before = nn.utils.parameters_to_vector(net.parameters())
    trainer(objective, steps=1, learning_rate=0.5, clip=clip).train(net)
    step = nn.utils.parameters_to_vector(net.parameters()) - before * (1 - 0.5 * 1e-4)
    assert step.norm().item() == pytest.approx(0.5 * clip, rel=1e-3)


def test_a_rate_that_ruins_the_plain_network_is_an_error_and_not_a_result(run):
    with pytest.raises(UserError, match=r"ruined the network.* fell from \d+% to \d+%"):
        run("lda", {"train.learning_rate": 30, "task.pretraining": 150})


def test_long_filters_turn_as_far_as_short_ones(objective):
    short = network()
    short[0].weight.data *= 2 / short[0].weight.data.norm(dim=1, keepdim=True)
    long = copy.deepcopy(short)
    long[0].weight.data *= 10
    start = short[0].weight.detach().clone()
    for net in (short, long):
        trainer(objective, learning_rate=0.1).train(net)
    assert torch.allclose(long[0].weight / 10, short[0].weight, atol=0.02)
    assert (short[0].weight - start).abs().max() > 0.1


def test_a_batchnorm_after_cw_ends_with_the_statistics_that_testing_meets(objective):
    net = network(nn.ReLU(), ConceptWhitening(16))
    trainer(objective, batch_size=6).train(net)
    with torch.no_grad():
        met = float(net[:3](objective.inputs[np.arange(400)]).var((0, 2, 3)).mean())
    assert met > 1.5  # Each training batch had a variance of 1 at most.
    assert float(net[3].running_var.mean()) == pytest.approx(met, rel=0.2)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_fitted_head_agrees_with_scikit_learn(classes, objective):
    labels, net = objective.labels % classes, nn.Sequential(nn.Flatten(), nn.Linear(12, 4))
    shifted = objective.inputs.through(lambda x: 30 * x + 100, "shifted")
    fit_linear(net, net[1], Objective(shifted, labels))
    x = objective.inputs[np.arange(400)].flatten(1)
    ours = net(30 * x + 100).softmax(1).detach().numpy()
    assert (
        abs(ours[:, :classes] - LogisticRegression().fit(x, labels).predict_proba(x)).mean() < 0.03
    )
    assert ours[:, classes:].max() < 1e-4


@pytest.mark.filterwarnings("error")
def test_processes_keep_their_own_buffers_without_a_warning(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(training, "world_size", lambda: 2)
    distributed = torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = training._across_processes(network(), torch.device("cpu"))
        assert not wrapped.will_sync_module_buffers()
    finally:
        distributed.destroy_process_group()


def test_an_older_torch_is_asked_in_its_own_words(monkeypatch):
    def wrap(module, broadcast_buffers=True, find_unused_parameters=False):
        return broadcast_buffers

    monkeypatch.setattr(training, "world_size", lambda: 2)
    monkeypatch.setattr(training, "DistributedDataParallel", wrap)
    assert training._across_processes(network(), torch.device("cpu")) is False


def test_torchrun_trains_one_network_on_two_processes(tiny, run, tmp_path, monkeypatch):
    # Both start from one pretrained network, and neither is served the other's training.
    monkeypatch.setenv("CWBENCH_CACHE", str(tmp_path / "one"))
    run("random")
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    alone = run("cw", seed=77)[0].record
    monkeypatch.setenv("CWBENCH_CACHE", str(tmp_path / "two"))
    command = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", "-m", "cwbench", "run", "--method=cw", "--task=shapes"]
    command += ["--seed=77", "--device=cpu", "--json", f"--results={tmp_path / 'both'}"]
    command += [f"--set={key}={value}" for key, value in tiny.items()]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=150,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert done.returncode == 0, done.stderr
    (record,) = read_records(tmp_path / "both")
    assert len(done.stdout.splitlines()) == 1
    assert record.hardware.startswith("2 × ")
    assert record.counts == alone.counts
    assert record.metrics["purity_auc"].value == pytest.approx(
        alone.metrics["purity_auc"].value, abs=0.03
    )


@pytest.mark.parametrize("own_loss", [False, True])
@pytest.mark.parametrize("power", [None, 0.5, 1])
def test_class_weights_count_once_whatever_the_sampling_and_the_loss(power, own_loss, objective):
    labels = (torch.arange(400) % 10 == 0).long()
    weights = 200 / labels.bincount()
    # With nothing to see, a network learns the classes' shares of the loss.
    net = nn.Sequential(nn.Flatten(), nn.Dropout(1), nn.Linear(12, 2))

    def losses(inputs, classes, _rows):
        return nn.functional.cross_entropy(net(inputs), classes, reduction="none")

    trainer(Objective(objective.inputs, labels, weights), steps=60, batch_size=200).train(
        net,
        main_loss=losses if own_loss else None,
        sampling=None if power is None else weights[labels] ** power,
    )
    assert net[2].bias.softmax(0)[1].item() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("interrupted", [False, True])
def test_early_stopping_keeps_the_best_weights(interrupted, objective, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    net, seen = network(), []
    merits = iter([1, 3, *[KeyboardInterrupt] * interrupted, 2, 0, 1])

    def merit():
        if (value := next(merits)) is KeyboardInterrupt:
            raise value
        seen.append(net[0].weight.clone())
        return value

    if interrupted:
        with pytest.raises(KeyboardInterrupt):
            trainer(objective, steps=12).train(net, merit=merit)
    (last := trainer(objective, steps=12)).train(net, merit=merit)
    assert [net[0].weight.equal(each) for each in seen] == [False, True, False, False, False]
    assert last.counts["kept_step"] == 5
