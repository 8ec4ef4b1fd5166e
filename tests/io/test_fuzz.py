"""Every reader, given a good file with random damage, gives a result or one short message."""

import io
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save

from masking_fast import Mask
from masking_fast._base.errors import InputError
from masking_fast.data import arrays
from masking_fast.data.images import decode
from masking_fast.data.structures import read_taxonomy
from masking_fast.io.classes import number_labels, read_classes
from masking_fast.io.lists import read_list
from masking_fast.io.text import read_lines
from masking_fast.train.config import read_config

CLASSES = ["cat", "big dog", "café"]
SPLINTERS = [
    *(bytes([byte]) for byte in b",;\t| \n\r\"'#01-/\\>=[({\0\xff"),
    *"true given allow class parent id label path cat .jpg ² ٣ \ufeff".encode().split(),
    *(b"9" * 5000, b'"' + b"a" * 140_000, b"# masking-fast mask, format "),
]


def saved(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def mask(file):
    Mask.from_file(file)
    Mask.from_file(file, CLASSES)


def taxonomy(file):
    read_taxonomy(file, CLASSES, 1)


def table(file):
    number_labels(read_list(file), CLASSES)


def labels(file):
    number_labels(read_list(file, classes=CLASSES), CLASSES)


def array(file):
    arrays.FloatTable(arrays.open_array(file, ["logits"]), file)[:10]


def image(file):
    assert decode(str(file)).shape[2] == 3


PICTURE = Image.linear_gradient("L").resize((9, 7)).convert("RGB")
READERS = {
    "pairs.csv": (mask, "true,given,allow\ncat,big dog,yes\ncafé,cat,no\n"),
    "groups.csv": (mask, "class,group\ncat,pet\nbig dog,pet\ncafé,\n"),
    "matrix.csv": (mask, ",cat,big dog,café\ncat,1,1,0\nbig dog,0,1,0\ncafé,1,,1\n"),
    "paths.txt": (taxonomy, "all > pet > cat\nall > pet > big dog\nall > place > café\n"),
    "parents.csv": (taxonomy, "id,class,parent\n1,cat,pet\n2,big dog,4\n3,café,\n4,pet,\n"),
    "list.txt": (table, "a/1.jpg cat\na/2.jpg big dog\na/3.jpg 2\n"),
    "table.csv": (table, 'path,label\na/1.jpg,cat\n"a/2.jpg","big dog"\n'),
    "labels.csv": (labels, "label,note\ncat,\nbig dog,ok\n2,\n"),
    "classes.txt": (read_classes, "cat\nbig dog\ncafé\n"),
    "settings.toml": (read_config, 'mask = "full"\nlabels = "~/a.csv"\nepochs = 3\ntracker = ["wandb"]\n'),
    "logits.npy": (array, saved(lambda stream: np.save(stream, np.ones((3, 2), np.float32)))),
    "logits.safetensors": (array, save({"logits": torch.ones(3, 2), "labels": torch.arange(3)})),
    "image.jpg": (image, saved(lambda stream: PICTURE.save(stream, "JPEG"))),
    "image.png": (image, saved(lambda stream: PICTURE.save(stream, "PNG"))),
}


def damaged(content, rng):
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = rng.randrange(min(len(content), 700) + 1)
        splinter = rng.choice([b"", rng.randbytes(1), *rng.choices(SPLINTERS, k=4)])
        content = content[:start] + splinter + content[start + rng.choice([0, 0, 0, 1, 1, 9, 10**6]) :]
    return content


def message_of(reader, file):
    try:
        reader(file)
    except InputError as error:
        return str(error)
    return None


@pytest.mark.filterwarnings("ignore")  # numpy's and Pillow's, of odd headers
@pytest.mark.parametrize("name", READERS)
def test_damage_never_crashes_a_reader(tmp_path, name):
    (reader, content), file, rng = READERS[name], tmp_path / name, random.Random(name)
    content = content.encode() if isinstance(content, str) else content
    file.write_bytes(content)
    assert message_of(reader, file) is None
    for _ in range(150):
        file.write_bytes(damaged(content, rng))
        if (message := message_of(reader, file)) is not None:
            assert name in message


VISIBLE = st.characters(exclude_categories=["Cc", "Cs"], exclude_characters="\ufeff")
WORDS = ["café", "×", "№", "€", "™", "µm", "猫", "кошка", "İstanbul", "encoding: cp1252", "cat\n" * 3]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@given(lines=st.lists(st.sampled_from(WORDS) | st.text(VISIBLE), min_size=1, max_size=4))
def test_unicode_text_is_never_taken_for_another_encoding(tmp_path, encoding, lines):
    (file := tmp_path / "text").write_bytes("\n".join(lines).encode(encoding))
    assert "".join(line for _, line in read_lines(file)) == "\n".join(lines)
