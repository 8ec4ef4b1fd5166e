"""Reading lists of Clothing1M's size and layout: `python -m benchmarks.trainer.lists`. No image is opened."""

import tempfile
from pathlib import Path

from benchmarks.trainer.turns import median_seconds
from masking_fast.data.clothing1m import CATEGORIES, RELEASE
from masking_fast.data.sources import read_dataset

SIZES = {"train": 1_000_000, "clean": 47_570, "validation": 14_313, "test": 10_526}


def write_release(root):
    for role, (keys, labels) in RELEASE.items():
        paths = [f"images/{n % 10}/{n % 100:02}/{role}{n:010},{7 * n:010}.jpg" for n in range(SIZES[role])]
        (root / keys).write_text("\n".join(paths))
        with (root / labels).open("a") as file:
            file.writelines(f"{path} {n % len(CATEGORIES)}\n" for n, path in enumerate(paths))


def main():
    with tempfile.TemporaryDirectory() as root:
        write_release(Path(root))
        [seconds] = median_seconds({"read": lambda: read_dataset(root)}, turns=3, warm_up=0).values()
    print(f"{sum(SIZES.values()):,} keys and their labels in {seconds:.1f} s")


if __name__ == "__main__":
    main()
