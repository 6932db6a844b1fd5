"""What a network goes through before a method gets it: pretrain, settle BatchNorm, fit the head.

Each stage takes a network and returns one. `trainer.BudgetTrainer` then spends the budget.
"""

import copy
from collections import defaultdict
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cwbench.training.budget import Budget
from cwbench.training.head import fit_linear
from cwbench.training.trainer import BudgetTrainer, Objective

_PRETRAINING_RATE = 0.1
_SETTLING_IMAGES = 1024


def pretrain(net: nn.Module, objective: Objective, steps: int, key: str) -> nn.Module:
    """Train random weights on the main objective. `key` lets an interrupted run resume."""
    budget = Budget(steps=steps, learning_rate=_PRETRAINING_RATE)
    BudgetTrainer(objective, budget, 0, key, "Pretraining the network", from_scratch=True).train(
        net
    )
    return net


@torch.no_grad()
def settle_batchnorm(net: nn.Module, objective: Objective) -> nn.Module:
    """Give each BatchNorm this data's statistics, and a scale and shift that keep its function.

    In training mode a BatchNorm uses the batch's statistics. If the stored ones came from other
    data, that alone changes the network, and a short budget is spent on repairing it.
    """
    moments: dict[nn.Module, list[Tensor]] = defaultdict(list)
    samples: dict[nn.Module, Tensor] = {}

    def measure(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if len(inputs) != 1 or inputs[0].shape[1] != norm.num_features:
            return  # A subclass that takes a condition, or its channels last.
        x = inputs[0]
        if norm not in samples:
            samples[norm] = x[:2].clone()
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
        cells, mean = x.numel() // x.shape[1], mean.double()
        moments[norm].append(cells * torch.stack([mean**0, mean, variance + mean**2]))

    norms = [m for m in net.modules() if isinstance(m, _BatchNorm)]
    norms = [norm for norm in norms if norm.affine and norm.track_running_stats]
    if not norms:
        return net
    rows = np.random.default_rng(0).permutation(len(objective.labels))[:_SETTLING_IMAGES]
    with ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(measure))
        for batch in objective.inputs.take(np.sort(rows)).batches("Settling BatchNorm"):
            net.eval()(batch)
    for norm in filter(moments.__contains__, norms):
        cells, total, squares = torch.stack(moments[norm]).sum(0)
        mean = total / cells
        before, state = norm(samples[norm].clone()), copy.deepcopy(norm.state_dict())
        _rebase(norm, mean, (squares / cells - mean**2).clamp(min=0))
        # A subclass may have another formula, and a pruned weight is computed anew at each call.
        if (norm(samples[norm]) - before).abs().max() > 1e-3 * before.abs().max() + 1e-5:
            norm.load_state_dict(state)
    return net


def fit_head(net: nn.Module, objective: Objective, head: str) -> nn.Module:
    """Fit the final Linear, at the path `head`, for weights that were trained on other classes."""
    linear = net.get_submodule(head)
    assert isinstance(linear, nn.Linear)
    fit_linear(net, linear, objective)
    return net


def _rebase(norm: _BatchNorm, mean: Tensor, variance: Tensor) -> None:
    assert norm.running_mean is not None and norm.running_var is not None
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    norm.bias.add_((gain * (mean - norm.running_mean)).to(norm.bias))
    norm.weight.copy_(gain * (variance + norm.eps).sqrt())
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)
