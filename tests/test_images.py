"""Pixels."""

import numpy as np
import pytest
import torch

from lbsummary import SummaryWarning
from lbsummary._events import pictures

RGB = np.random.default_rng(0).integers(0, 256, (8, 6, 3), np.uint8)


@pytest.mark.parametrize(
    ("image", "layout", "expected"),
    [
        (RGB, None, RGB),
        (RGB.transpose(2, 0, 1), None, RGB),
        (RGB[..., 0], None, RGB[..., 0]),
        (RGB[..., :1], None, RGB[..., 0]),
        (RGB[None], None, RGB),
        (torch.tensor(RGB).permute(2, 0, 1)[None] / 255, None, RGB),
        (RGB[:3], "HWC", RGB[:3]),
        (RGB[None, ..., 1], "NHW", RGB[..., 1]),
        (RGB[..., [0, 1, 2, 0]], None, RGB[..., [0, 1, 2, 0]]),
    ],
)
def test_layouts(summary, written, image, layout, expected):
    summary.reduce_image("i", image, 0, layout=layout)
    assert np.array_equal(written().pixels("i"), expected)


@pytest.mark.parametrize(
    ("row", "value_range", "expected"),
    [
        ([0, 1, 7], None, [0, 1, 7]),
        ([0.2, 0.4], None, [51, 102]),
        ([True, False], None, [255, 0]),
        ([-1, 0, 4], None, [0, 51, 255]),
        ([0, 256, 1280], None, [0, 51, 255]),
        ([-0.5, 0.5, 1.5, 200], None, [0, 1, 3, 255]),
        ([np.nan, -np.inf, 2, 12, np.inf], None, [0, 0, 0, 255, 255]),
        ([-1.7e308, 0, 1.7e308], None, [0, 128, 255]),
        ([np.nan], None, [0]),
        ([-9, -1, 0, 1, 9], (-1, 1), [0, 0, 128, 255, 255]),
    ],
)
def test_brightness(summary, written, row, value_range, expected):
    summary.reduce_image("i", [row], 0, value_range=value_range)
    assert written().pixels("i").tolist() == [expected]


def test_batches_tile_up_to_max_images(summary, written):
    summary.reduce_image("i", np.arange(1, 3).repeat(4).reshape(2, 2, 2), 0, layout="NHW", max_images=3)
    summary.reduce_image("i", np.full((5, 1, 1, 3), (7, 8, 9)), 0, layout="NHWC", max_images=3)
    summary.reduce_image("nothing", np.zeros((0, 8, 8, 3)), 0)
    log = written()
    pixels = log.pixels("i")
    assert log.tags == {"i"} and pixels.shape == (6, 6, 3)
    assert [pixels[y, x].tolist() for y in (0, 4) for x in (0, 4)] == [[1] * 3, [2] * 3, [7, 8, 9], [0] * 3]


def test_tiles_past_the_limit_are_left_out(summary, written, monkeypatch):
    monkeypatch.setattr(pictures, "MOST_PIXELS", 50)
    summary.reduce_image("i", np.ones((4, 4, 4)), 0, layout="NHW")
    with pytest.warns(SummaryWarning, match="shows 2 of its 4 images"):
        assert written().pixels("i").shape == (4, 10)


@pytest.mark.parametrize(("name", "encoding"), [("png", "PNG"), (".JPG", "JPEG"), ("Jpeg", "JPEG")])
def test_report_image_stretches_planes(summary, written, name, encoding):
    planes = np.repeat([0.1, 0.2, 0.6], 16 * 8)
    summary.report_image("i", name, planes, (3, 16, 8), 0)
    picture = written().picture("i")
    assert (picture.format, picture.size) == (encoding, (8, 16))
    np.testing.assert_allclose(picture.getpixel((3, 3)), (0, 51, 255), atol=2)
