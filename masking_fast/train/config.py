"""Settings as a TOML file."""

import os
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from masking_fast._base.errors import InputError, require_known
from masking_fast.data.structures import MASKS
from masking_fast.io.text import read_lines
from masking_fast.train.settings import CORRECTIONS, NO_FILE, Settings

FORMAT_VERSION = 1
PATHS = ("data", "labels", "checked", "mask", "taxonomy", "noisy_run", "init", "out")


def to_toml(settings: Settings) -> str:
    """With absolute paths, so that the file serves from anywhere."""
    chosen = {name: value for name, value in asdict(settings).items() if value is not None}
    if settings.init is not None:
        chosen |= {name: NO_FILE for name in CORRECTIONS if name not in chosen}
    return tomlkit.dumps({"format_version": FORMAT_VERSION, **_anchored(chosen, Path())})


def read_config(file: Path) -> dict[str, Any]:
    """Each setting as it would be typed after its flag. Paths count from the file's folder."""
    try:
        table = tomlkit.parse("".join(line for _, line in read_lines(file))).unwrap()
    except TOMLKitError as error:
        raise InputError(f"{file} is not valid TOML: {error}") from error
    if (version := table.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(
            f"{file} has format version {version}, and this release reads version {FORMAT_VERSION}"
        )
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = {"lr": "learning_rate"}.get(key.lower(), key.lower().replace("-", "_"))
        try:
            require_known("setting", name, ["out", *(field.name for field in fields(Settings))])
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
        if name in values:
            raise InputError(f"{file} sets {name} twice")
        if name == "tracker":
            values[name] = [str(item) for item in (value if isinstance(value, list) else [value])]
        elif isinstance(value, list | dict):
            raise InputError(f"{file}: {key} takes one value")
        else:
            values[name] = str(value)
    return _anchored(values, file.parent)


def _anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """`data` and `mask` may be names, such as cifar10 and block, and not paths."""
    paths = {name: folder / os.path.expanduser(values[name]) for name in PATHS if name in values}
    if "data" in paths and not paths["data"].exists():
        del paths["data"]
    if "mask" in paths and (values["mask"] in MASKS or not paths["mask"].exists()):
        del paths["mask"]
    declined = [name for name in CORRECTIONS if values.get(name) == NO_FILE]
    return values | {name: os.path.abspath(path) for name, path in paths.items() if name not in declined}
