import torch

from masking_fast.data.distortions import HOLE, distort


def images(side=12):
    return torch.randint(
        256, (64, side, side, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )


def test_at_no_strength_the_images_stay_as_they_are():
    for side in (1, 5, 12):
        torch.testing.assert_close(distort(images(side), 0.0), images(side).float(), atol=1e-2, rtol=0)


def test_each_image_is_changed_in_its_own_way_and_stays_in_range():
    found = distort(images()[:1].expand(64, -1, -1, -1), torch.tensor(1.0))
    assert len(found.flatten(1).unique(dim=0)) == 64
    assert 0 <= found.min() <= found.max() <= 255


def test_the_hole_is_grey_and_leaves_most_of_an_image():
    red = torch.tensor([160, 40, 40], dtype=torch.uint8).expand(64, 12, 12, 3)
    found = distort(red, 0.9)
    hole = (found[..., 0] == found[..., 1]).float().mean((1, 2))
    assert 0 < hole.min() <= hole.max() <= HOLE**2
