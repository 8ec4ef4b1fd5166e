"""The command's masks: those that it knows by name, and those from files."""

from collections.abc import Callable
from pathlib import Path

from masking_fast._base.errors import InputError, require_known
from masking_fast.data import clothing1m
from masking_fast.data.superclasses import SUPERCLASS_OF
from masking_fast.io import taxonomy_files
from masking_fast.mask import Mask

COLUMNS = [3, 5]  # CIFAR-10's cat and dog.
BLOCK_SIZE = 5


def mask_by_name_or_file(mask: str, classes: list[str]) -> Mask:
    if mask in MASKS or not (Path(mask).exists() or Path(mask).suffix):
        return named_mask(mask, classes)
    try:
        return Mask.from_file(mask, classes)
    except InputError:
        raise
    except ValueError as error:  # Too many cells.
        raise InputError(f"{mask}: {error}") from error


def read_taxonomy(file: Path, classes: list[str], depth: int) -> Mask:
    taxonomy, keys = taxonomy_files.read(file, classes)
    try:
        mask = Mask.from_taxonomy(taxonomy, keys, depth=depth)
        if depth > 1 and mask == Mask.from_taxonomy(taxonomy, keys):
            raise ValueError(f"a depth of {depth} adds nothing, as no two parents share an ancestor")
    except ValueError as error:
        raise InputError(f"{file}: {error}") from error
    return mask.named(classes)


def named_mask(name: str, classes: list[str]) -> Mask:
    """The mask `name` over `classes`, in their order."""
    require_known("mask", name, MASKS)
    build, fewest = MASKS[name]
    if len(classes) < fewest:
        raise InputError(
            f"the {name} structure needs at least {fewest} classes, and the data has {len(classes)}"
        )
    try:
        return build(classes)
    except ValueError as error:  # Too many cells, or classes that it is not for.
        raise InputError(f"cannot build the {name} mask: {error}") from error


def _block(classes: list[str]) -> Mask:
    """CIFAR-100's superclasses if these are its classes, else consecutive fives."""
    names = [name.lower().replace(" ", "_").replace("-", "_") for name in classes]
    if sorted(names) == sorted(SUPERCLASS_OF):
        return Mask.from_groups([SUPERCLASS_OF[name] for name in names], classes)
    return Mask.block(classes, BLOCK_SIZE)


# How to build each, and the fewest classes that it takes.
MASKS: dict[str, tuple[Callable[[list[str]], Mask], int]] = {
    "tridiagonal": (Mask.tridiagonal, 2),
    "column": (lambda classes: Mask.column(classes, COLUMNS), max(COLUMNS) + 1),
    "block": (_block, BLOCK_SIZE),
    "identity": (Mask.identity, 1),
    "full": (Mask.full, 1),
    clothing1m.CLOTHING1M: (lambda classes: Mask.from_pairs(clothing1m.flips(classes), classes), 1),
}
