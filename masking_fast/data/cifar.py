"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), through torchvision.

Their files are pickles. torchvision loads one only if its checksum is the published one.
"""

from pathlib import Path
from urllib.error import URLError

import torch

from masking_fast._base.errors import InputError
from masking_fast.data.dataset import Dataset, Split

FOLDERS = {"cifar10": "cifar-10-batches-py", "cifar100": "cifar-100-python"}


def download_folder() -> Path:
    return Path(torch.hub.get_dir()) / "datasets"


def read_cifar(name: str, root: Path, download: bool) -> Dataset:
    """From `root / FOLDERS[name]`. A sample's name is its split and row, such as `train/17`."""
    from torchvision import datasets

    splits = []
    for split in ("train", "test"):
        try:
            data = getattr(datasets, name.upper())(str(root), train=split == "train", download=download)
        except URLError as error:
            raise InputError(f"cannot download {name} ({error.reason}): unpack a copy in {root}") from error
        except RuntimeError as error:
            raise InputError(
                f"{root / FOLDERS[name]} is incomplete, or is not the published {name}"
            ) from error
        names = [f"{split}/{row}" for row in range(len(data))]
        splits.append(Split(names, list(data.data), torch.tensor(data.targets)))
    return Dataset(data.classes, splits[0], splits[1])
