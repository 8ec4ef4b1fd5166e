"""Decoding images, and the batches made of them."""

import runpy
import struct
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from rich.progress import Progress
from sklearn.datasets import load_sample_image

from masking_fast._base.errors import InputError
from masking_fast.data import pipeline
from masking_fast.data.crops import random_part
from masking_fast.data.dataset import Split
from masking_fast.data.features import read_features
from masking_fast.data.images import decode
from masking_fast.data.pipeline import InMemory, Streamed, draw_epoch
from masking_fast.data.sources import read_dataset
from masking_fast.train.loader import Loader


def ramps(count, side):
    """Red is the image's index, green its row and blue its column."""
    return list(np.indices((count, side, side)).transpose(1, 2, 3, 0).astype(np.uint8))


def split_of(images):
    return Split(range(len(images)), images, torch.zeros(len(images)))


def open_pipeline(images, side):
    return Loader(Progress(disable=True), workers=2).pipeline(split_of(images), side)


def epoch_of(source, count, *, seed=0, epoch=1, flip=True, batch_size=8):
    order, draws = draw_epoch(count, seed, epoch, flip)
    return order, torch.cat(list(source.augmented(order.split(batch_size), draws)))


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("RGB", (10, 20, 30), "png", (10, 20, 30)),
        ("L", 100, "jpg", (100, 100, 100)),
        ("1", 1, "bmp", (255, 255, 255)),
        ("P", (200, 0, 50), "gif", (200, 0, 50)),
        ("CMYK", (255, 0, 0, 0), "tif", (0, 255, 255)),
        ("RGBA", (10, 20, 30, 255), "png", (10, 20, 30)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("LA", (100, 255), "png", (100, 100, 100)),
        ("I;16", 257 * 100, "png", (100, 100, 100)),
        ("I", 257 * 100, "tif", (100, 100, 100)),
        ("F", 0.2, "tif", (51, 51, 51)),
        ("LAB", (255, 128, 128), "tif", (255, 255, 255)),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, mode, colour, suffix, expected):
    path = tmp_path / f"image.{suffix}"
    Image.new(mode, (8, 8), colour).save(path)
    pixels = decode(str(path))
    assert (pixels.shape, pixels.dtype) == ((8, 8, 3), np.uint8)
    assert pixels[3, 3].tolist() == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(("dtype", "top"), [(np.float32, 200), (np.int32, 4000), (np.uint16, 4000)])
def test_deep_grey_has_one_scale_for_the_data_set(tmp_path, dtype, top):
    for name, share in {"train/a/1": 1, "train/b/1": 0.004, "test/a/1": 0.5, "test/b/1": 0.05}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        Image.fromarray(np.full((4, 4), top * share, dtype)).save(tmp_path / f"{name}.tif")
    data = read_dataset(str(tmp_path))
    bright, *others = (int(decode(image)[0, 0, 0]) for image in (*data.train.images, *data.test.images))
    assert bright >= 200
    assert others == pytest.approx([0.004 * bright, 0.5 * bright, 0.05 * bright], abs=1)


def test_a_flawed_exif_tag_spoils_no_image(tmp_path):
    def tag(number, kind, value):
        return struct.pack("<HHI4s", number, kind, len(value) if kind == 2 else 1, value)

    # The orientation, and text where the resolution should be a fraction.
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tag(0x0112, 3, b"\x06") + tag(0x011A, 2, b"abc\0") + bytes(4)
    Image.new("RGB", (32, 16)).save(tmp_path / "photo.jpg", exif=exif)
    assert decode(str(tmp_path / "photo.jpg")).shape == (32, 16, 3)


def test_exif_rotation_is_applied(tmp_path):
    image = Image.new("L", (32, 16))
    image.paste(255, (0, 0, 16, 16))
    exif = image.getexif()
    exif[0x0112] = 6  # Shown turned clockwise, which takes the white left half to the top.
    image.save(tmp_path / "photo.jpg", exif=exif)
    upright = decode(str(tmp_path / "photo.jpg"))
    assert upright.shape == (32, 16, 3)
    assert upright[:16].min() > 250
    assert upright[16:].max() < 5


@pytest.mark.parametrize(
    ("at_least", "shape"), [(None, (203, 301)), (102, (203, 301)), (100, (102, 151)), (1, (26, 38))]
)
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}], ids=str)
def test_a_jpeg_has_pillows_pixels_at_every_reduction(tmp_path, at_least, shape, options):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(203, 301, 3), dtype=np.uint8)).save(
        tmp_path / "photo.jpg", **options
    )
    expected = Image.open(tmp_path / "photo.jpg")
    if at_least:
        expected.draft(None, (at_least, at_least))
    pixels = decode(str(tmp_path / "photo.jpg"), at_least)
    assert pixels.shape == (*shape, 3)
    np.testing.assert_allclose(pixels.astype(int), np.array(expected), atol=2)


def test_a_rough_photo_is_nearly_the_exact_one(tmp_path):
    Image.fromarray(load_sample_image("flower.jpg")).save(tmp_path / "photo.jpg", quality=90)
    exact, rough = (decode(str(tmp_path / "photo.jpg"), rough=rough).astype(int) for rough in (False, True))
    assert np.abs(exact - rough).mean() < 1.5


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 2), (90, 90)])
@pytest.mark.parametrize("draw", [0, 0.999999])
def test_a_crop_fits_an_image_of_any_shape(shape, draw):
    part = random_part(np.full((*shape, 3), 9, np.uint8), 72, [draw] * 4)
    np.testing.assert_array_equal(part, np.full((72, 72, 3), 9))


def test_typical_side_is_the_median_shorter_side():
    assert (
        split_of([np.zeros(shape, np.uint8) for shape in [(8, 90), (40, 30), (500, 500)]]).typical_side()
        == 30
    )


@pytest.mark.parametrize("side", [16, 80])
@pytest.mark.parametrize("keep", [0, 0.7], ids=["empty", "cut short"])
def test_a_broken_image_is_named_before_any_batch(tmp_path, monkeypatch, side, keep):
    monkeypatch.setattr(pipeline, "IMAGES_PER_WORKER", 2)
    path = tmp_path / "broken.jpg"
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])
    with pytest.raises(InputError, match=r"^cannot read the image \S+broken.jpg: [^\n]+$"):
        open_pipeline([*ramps(3, 8), str(path)], side)


@pytest.mark.parametrize("side", [16, 80])
def test_several_faults_are_named_at_once_and_then_the_search_ends(tmp_path, side):
    with pytest.raises(
        InputError, match=r"/0.jpg: it is missing; .*/9.jpg: it is missing; and perhaps more$"
    ):
        open_pipeline([str(tmp_path / f"{number}.jpg") for number in range(30)], side)


def test_small_images_are_kept_in_memory_while_they_fit(monkeypatch):
    assert isinstance(open_pipeline(ramps(2, 8), 64), InMemory)
    assert isinstance(open_pipeline(ramps(2, 8), 65), Streamed)
    monkeypatch.setattr(pipeline, "MEMORY_LIMIT", 1000)
    assert isinstance(open_pipeline(ramps(2, 8), 64), Streamed)


@pytest.mark.parametrize("side", [32, 72], ids=["in memory", "streamed"])
class TestPipelines:
    def test_plain_batches_are_the_central_squares(self, side):
        images = ramps(3, side)
        wide = np.pad(images[2], ((0, 0), (10, 10), (0, 0)), constant_values=255)
        [pixels] = open_pipeline([*images[:2], wide], side).plain([torch.arange(3)])
        np.testing.assert_array_equal(pixels, images)

    def test_an_epoch_has_each_image_once_beside_its_index(self, side):
        indices, pixels = epoch_of(open_pipeline(ramps(33, side), side), 33)
        assert indices.tolist() != sorted(indices.tolist()) == list(range(33))
        assert pixels.shape == (33, side, side, 3)
        assert (pixels[..., 0] == indices[:, None, None]).all()

    @pytest.mark.parametrize("flip", [False, True])
    def test_flips_are_horizontal_and_optional(self, side, flip):
        _, pixels = epoch_of(open_pipeline(ramps(40, side), side), 40, flip=flip)
        mirrored = int((pixels[:, 0, 0, 2] > pixels[:, 0, -1, 2]).sum())
        assert 10 <= mirrored <= 30 if flip else mirrored == 0
        assert (pixels[:, 0, 0, 1] < pixels[:, -1, 0, 1]).all()
        assert len(pixels[:, side // 2, side // 2, 1].unique()) >= 5  # Each image has its own crop.

    def test_an_epoch_depends_on_seed_and_number_alone(self, side, monkeypatch):
        source = open_pipeline(ramps(20, side), side)
        global_state = torch.get_rng_state()
        _, first = epoch_of(source, 20)
        assert not torch.equal(first, epoch_of(source, 20, epoch=2)[1])
        assert not torch.equal(first, epoch_of(source, 20, seed=1)[1])
        monkeypatch.setattr(pipeline, "IMAGES_PER_WORKER", 10)
        assert torch.equal(first, epoch_of(source, 20, batch_size=3)[1])
        assert torch.equal(global_state, torch.get_rng_state())


def test_features_that_are_copied_to_the_device_give_the_batches_of_mapped_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "COPIED_NUMBERS", 12)
    np.save(tmp_path / "train.npy", np.arange(50, dtype=np.float16).reshape(10, 5))
    np.save(labels := tmp_path / "train_labels.npy", np.arange(10))
    features = read_features(tmp_path / "train.npy", {labels.name: labels})[0].select(torch.arange(1, 10))
    sources = pipeline.Mapped(features), pipeline.Resident(features, torch.device("cpu"))
    torch.testing.assert_close(*(epoch_of(source, 9, batch_size=4) for source in sources))


def test_alternating_flips_show_each_image_both_ways_in_two_epochs():
    first, second = (
        draw_epoch(100, 0, epoch, True, alternate=True)[1][:, pipeline.MIRROR] for epoch in (3, 4)
    )
    assert (first + second == 1).all()
    assert 30 < first.sum() < 70
    assert not draw_epoch(100, 0, 1, False, alternate=True)[1][:, pipeline.MIRROR].any()


def test_a_jpeg_has_the_same_pixels_without_simplejpeg(tmp_path, monkeypatch):
    path = str(tmp_path / "photo.jpg")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 48, 3), np.uint8)).save(path)
    expected = decode(path, at_least=16)
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    assert np.array_equal(runpy.run_path(decode.__code__.co_filename)["decode"](path, at_least=16), expected)
