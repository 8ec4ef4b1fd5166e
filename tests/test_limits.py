"""What lies past a limit of docs/limits.md is refused by name, before memory is spent on it."""

import os
import struct
import zlib

import pytest
import torch
from kit.errors import raises_naming
from kit.limits import spare_memory

from masking_fast import Mask
from masking_fast._base.errors import InputError, nearest_names
from masking_fast.data.images import decode
from masking_fast.data.structures import named_mask
from masking_fast.io.text import LARGEST_FILE
from masking_fast.train.settings import Settings

SPARE = 200 << 20
TOO_LARGE = {
    "identity": lambda: Mask.identity(2**28 + 1),
    "just past full": lambda: Mask.full(2**14 + 1),
    "full": lambda: Mask.full(2**28),
    "block": lambda: Mask.block(2**27, 3),
    "tridiagonal": lambda: Mask.tridiagonal(2**27),
    "column": lambda: Mask.column(2**27, [0, 1]),
    "groups": lambda: Mask.from_groups([0] * 20_000),
    "taxonomy": lambda: Mask.from_taxonomy([["root"]] * 20_000),
    "embeddings": lambda: Mask.from_embeddings(torch.ones(20_000, 1), 10_000),
    "by name": lambda: named_mask("full", [*map(str, range(20_000))]),
}


@pytest.mark.parametrize("kind", TOO_LARGE)
def test_too_many_cells(kind):
    with spare_memory(SPARE), raises_naming(ValueError, "limit is 268,435,456"):
        TOO_LARGE[kind]()


def test_too_large_a_text_file(tmp_path):
    with (file := tmp_path / "mask.csv").open("wb") as hollow:
        hollow.truncate(LARGEST_FILE + 1)
    with spare_memory(SPARE), raises_naming(InputError, "mask.csv", "limit of 4 GiB"):
        Mask.from_file(file)


def test_too_long_a_cell(tmp_path):
    (file := tmp_path / "mask.csv").write_text(f'true,given\na,"{"b" * 200_000}\n')
    with raises_naming(InputError, "mask.csv, line 2", "limit"):
        Mask.from_file(file)


def test_too_many_pixels(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    size = struct.pack(">IIBBBBB", 50_000, 50_000, 8, 2, 0, 0, 0)
    (file := tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + size) + chunk(b"IDAT"))
    with spare_memory(SPARE), raises_naming(InputError, "huge.png", "exceeds limit"):
        decode(str(file))


def test_an_image_that_would_never_end(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    with raises_naming(InputError, "pipe.jpg", "not a file"):
        decode(str(tmp_path / "pipe.jpg"))


def test_a_slip_among_very_many_classes_still_gets_a_hint():
    assert nearest_names("item 31415x", [f"item {number}" for number in range(50_000)], 1) == ["item 31415"]


@pytest.mark.parametrize(("name", "value"), [("momentum", 1), ("workers", 1025), ("image_size", 4097)])
def test_settings_past_their_range(name, value):
    with raises_naming(InputError, f"--{name.replace('_', '-')} must be"):
        Settings(**{name: value})
