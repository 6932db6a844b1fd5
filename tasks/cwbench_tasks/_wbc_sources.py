"""Where WBCAtt's labels and photographs are published."""

from dataclasses import replace

from cwbench.api import Download

_CREDIT = (
    "WBCAtt's labels: Tsutsui, Pang and Wen, NeurIPS 2023; MIT licence.\n"
    "The photographs: Acevedo et al. 2020, doi 10.17632/snkd93bnjr.1; CC BY 4.0."
)
_LABELS = tuple(
    Download(
        "https://raw.githubusercontent.com/apple2373/wbcatt/"
        f"ad255b80f6d56b9f72508b04466c3c4a2c95c97b/submission/pbc_attr_v1_{split}.csv",
        size,
        _CREDIT,
        known_hash=f"sha256:{sha256}",
    )
    for split, size, sha256 in (
        ("train", 913_486, "0ae43bc4e38740dd2d93859e3894af96cb570ebc709620fa41b5042c628ff9ec"),
        ("val", 152_836, "28a7c116c111e15652e995974770ceb91a1e123a9804d6a9c5e4a53d046be9a0"),
        ("test", 459_041, "f97100edd420a68d44fa15df11ef1f98a328813b9f5e9d49d67dbc20e89a73c5"),
    )
)
# Of the archive's eight classes these five are labelled, to the last photograph.
_FOLDERS = {
    name: f"PBC_dataset_normal_DIB/{name}"
    for name in ("basophil", "eosinophil", "lymphocyte", "monocyte", "neutrophil")
}
_PUBLISHED = Download(
    "https://data.mendeley.com/public-files/datasets/snkd93bnjr/files/"
    "2fc38728-2ae7-4a62-a857-032af82334c3/file_downloaded",
    281_366_219,
    _CREDIT,
    name="PBC_dataset_normal_DIB.zip",
    folders={folder: folder for folder in _FOLDERS.values()},
    content_hash="d45b35e90165425349c45fd5750870f507ef068e8bba6533df273d9c9c6f3d01",
)
_COPIES = (
    replace(
        _PUBLISHED,
        url="https://github.com/AuralinACC/Blood-Cell-Classification/archive/"
        "d2e7b75e11e21df3fb39f4d1d30004381663d96a.zip",
        size=304_000_000,
        name=None,
    ),
    replace(
        _PUBLISHED,
        url="https://github.com/kylewang1999/PBC_dataset/archive/"
        "c3c0681e2937577a26532c4c63411557fcd0fb29.zip",
        size=322_000_000,
        name=None,
        folders={
            f"{'other_types' if name == 'basophil' else 'wbc'}/{name}": folder
            for name, folder in _FOLDERS.items()
        },
    ),
)
DOWNLOADS = (*_LABELS, replace(_PUBLISHED, copies=_COPIES))
