"""Pixels."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image

from lbsummary import SummaryWarning
from lbsummary._backends import as_array
from lbsummary._events import canvas
from lbsummary._records import Key, pixels, wire
from lbsummary._records.images import Gallery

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
    sheet = log.pixels("i")
    assert log.tags == {"i"} and sheet.shape == (6, 6, 3)
    assert [sheet[y, x].tolist() for y in (0, 4) for x in (0, 4)] == [[1] * 3, [2] * 3, [7, 8, 9], [0] * 3]


def test_tiles_past_the_limit_are_left_out(summary, written, monkeypatch):
    monkeypatch.setattr(canvas, "MOST_PIXELS", 50)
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


def side_by_side(sheet, width):
    return sheet[0, :width].tolist(), sheet[0, width + 2 :].tolist()


@pytest.mark.parametrize(
    ("first", "second", "value_range", "expected"),
    [
        ([300, 301], [300, 380], None, ([0, 3], [0, 255])),
        ([300, 300], [380, 380], None, ([0, 0], [255, 255])),
        ([0, 255], [0, 1275], None, ([0, 51], [0, 255])),
        ([0.0002, 0.0006], [-0.001, 0.001], None, ([153, 204], [0, 255])),
        ([False, True], [-3.0, 2.0], None, ([153, 204], [0, 255])),
        ([np.nan, np.inf, -np.inf, 4, 5], [-5, 20, 0, 0, 0], None, ([0, 255, 0, 92, 102], [0, 255, 51, 51, 51])),
        (np.ma.array([9, 0], mask=[1, 0]), [-1, 4], None, ([0, 51], [0, 255])),
        ([np.nan, np.nan], [-1, 4], None, ([0, 0], [0, 255])),
        ([-1.7e308, -0.34e308], [0.34e308, 1.7e308], None, ([0, 102], [153, 255])),
        ([0.2, 0.4], [0, 7], None, ([51, 102], [0, 7])),
        ([0, 1000], [300, 380], (0, 5000), ([0, 51], [0, 255])),
    ],
)
def test_tiles_share_a_scale_once_one_is_stretched(summary, written, first, second, value_range, expected):
    summary.reduce_image("i", [first], 0, value_range=value_range)
    summary.reduce_image("i", [second], 0)
    assert side_by_side(written().pixels("i"), len(second)) == expected


def test_a_shared_scale_is_within_a_level_of_one_call_in_any_order_of_merging():
    rng = np.random.default_rng(0)
    ranges = [(0, 0.01), (0.1, 0.7), (-0.2, 0.1), (0.5, 0.5), (-900, 900)]  # The last one is past max_images.
    batches = [rng.uniform(*ends, (1, 3, 9, 7)) for ends in ranges]
    batches[0][0, 1, 2, 3] = batches[2][0, 2, 0, 5] = np.nan
    parts = [
        Gallery(0.0, 4, (((rank, 0, 0), tuple(pixels.to_tiles(as_array(batch), "NCHW", None)[0])),))
        for rank, batch in enumerate(batches)
    ]
    key, whole = Key("images", "i", 0), Gallery.merge(parts)
    for order in itertools.permutations(parts):
        sent = wire.decode(wire.encode({key: Gallery.merge(order[:3])}))[key]
        assert Gallery.merge([order[3], Gallery.merge([sent, order[4]])]) == whole
    shown = pixels.on_one_scale([pixels.Tile(*fields) for _, fields in whole.images])
    exact = pixels.to_tiles(as_array(np.concatenate(batches[:4])), "NCHW", None)
    for one, other in zip(shown, exact, strict=True):
        np.testing.assert_allclose(list(one[3]), list(other.pixels[3]), atol=1)


def palette_image(**info):
    image = Image.new("P", (4, 3), 1)
    image.putpalette([0, 0, 0, 255, 0, 0])
    image.info |= info
    return image


def with_transparency(image, colour):
    image.info["transparency"] = colour
    return image


def filled(mode, colour):
    return Image.new(mode, (4, 3), colour)  # As an array, this size fits both HWC and CHW.


LOOKS = {
    "P": (palette_image(), [255, 0, 0]),
    "P, transparent": (palette_image(transparency=b"\xff\x80"), [255, 0, 0, 128]),
    "P, RGBA palette": (filled("RGBA", (255, 0, 0, 128)).quantize(), [255, 0, 0, 128]),
    "PA": (palette_image().convert("PA"), [255, 0, 0, 255]),
    "1": (filled("1", 1), 255),
    "L": (filled("L", 9), 9),
    "L, transparent": (with_transparency(filled("L", 9), 9), [9, 9, 9, 0]),
    "LA": (filled("LA", (9, 7)), [9, 9, 9, 7]),
    "RGB": (filled("RGB", (1, 2, 3)), [1, 2, 3]),
    "RGB, transparent": (with_transparency(filled("RGB", (1, 2, 3)), (1, 2, 3)), [1, 2, 3, 0]),
    "RGBa": (filled("RGBa", (51, 0, 0, 51)), [255, 0, 0, 51]),
    "RGBX": (filled("RGBX", (1, 2, 3, 0)), [1, 2, 3]),
    "CMYK": (filled("CMYK", (0, 255, 255, 0)), [255, 0, 0]),
    "YCbCr": (filled("YCbCr", (76, 85, 255)), [254, 0, 0]),
    "HSV": (filled("HSV", (0, 255, 255)), [255, 0, 0]),
    "LAB": (filled("RGB", (255, 255, 255)).convert("LAB"), [255, 255, 255]),
    "I": (filled("I", 200), 200),
    "I;16": (filled("I;16", 257 * 100), 100),
    "I;16B": (Image.frombytes("I;16B", (4, 3), b"\x64\x00" * 12), 100),
    "F": (filled("F", 0.2), 51),
}


def test_a_pillow_image_is_taken_as_it_looks(summary, written):
    for name, (image, _) in LOOKS.items():
        summary.reduce_image(name, image, 0)
    summary.reduce_image("list", [LOOKS["P"][0], filled("L", 100)], 0)
    with pytest.raises(ValueError, match="mode I;16 would be clipped"):
        summary.reduce_image("mixed", [LOOKS["P"][0], LOOKS["I;16"][0]], 0)
    with pytest.raises(ValueError, match="conversion from La"):
        summary.reduce_image("premultiplied", filled("La", (51, 51)), 0)
    log = written()
    for name, (_, colour) in LOOKS.items():
        np.testing.assert_allclose(log.pixels(name), np.full((3, 4, *np.shape(colour)), colour), atol=1, err_msg=name)
    assert side_by_side(log.pixels("list"), 4) == ([[255, 0, 0]] * 4, [[100] * 3] * 4)


def test_report_image_takes_a_pillow_image_as_it_looks(summary, written):
    picture = RGB.copy()
    picture[0, 0] = (0, 255, 0)
    summary.report_image("rgb", "png", Image.fromarray(picture), (3, 8, 6), 0)
    summary.report_image("palette", "png", palette_image(), (3, 3, 4), 0)
    with pytest.raises(ValueError, match="height 3 and width 4 does not fit"):
        summary.report_image("turned", "png", palette_image(), (3, 4, 3), 0)
    log = written()
    assert np.array_equal(log.pixels("rgb"), picture) and (log.pixels("palette") == (255, 0, 0)).all()
