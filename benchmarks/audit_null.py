"""How often does an audit flag concepts that mean nothing?

python -m benchmarks.audit_null FOLDER    # with zebra/, random500_0/ and random500_1/
"""

import sys

import numpy as np
import pandas as pd
import timm
import torch
from torch.utils.data import TensorDataset
from torchvision import datasets, transforms

import cwbench
from cwbench_baselines.mean_difference import MeanDifference

CONCEPTS, FEW, SIZE, ZEBRA = 300, 40, 64, 340


class WithinClasses(MeanDifference):
    """The p-value depends only on whether a method holds the class fixed, and this one is quick."""

    name = "within-classes"
    requires = ("classes",)


def main(folder: str) -> None:
    net = timm.create_model("resnet18.a1_in1k", pretrained=True)
    steps = [
        transforms.Resize((SIZE, SIZE)),
        transforms.ToTensor(),
        transforms.Normalize(0.45, 0.225),
    ]
    files = datasets.ImageFolder(folder, transforms.Compose(steps))
    names = np.array(files.classes)[files.targets]
    rows = np.flatnonzero((names == "zebra") | np.char.startswith(names, "random"))
    zebras = names[rows] == "zebra"
    data = TensorDataset(torch.stack([files[row][0] for row in rows]), torch.tensor(ZEBRA * zebras))
    draws = np.random.default_rng(0).random((len(rows), CONCEPTS))
    anywhere, with_zebras = draws < 0.3, draws < np.where(zebras, 0.7, 0.2)[:, None]
    for method, labels in (
        (MeanDifference, anywhere),
        (WithinClasses, with_zebras),
        ("leace", anywhere[:, :FEW]),
        ("class-adjusted", with_zebras[:, :FEW]),
    ):
        table = cwbench.audit(
            net, "global_pool", pd.DataFrame(labels), data, classes=ZEBRA, method=method
        )
        clear = (table["effect_low"] > 0) | (table["effect_high"] < 0)
        flagged, corrected = (table[["p_value", "p_adjusted"]] <= 0.05).sum()
        print(
            f"{table['method'][0]}, of {len(table)}: {flagged} have p ≤ 0.05, "
            f"{corrected} after Holm; {clear.sum()} intervals exclude 0",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1])
