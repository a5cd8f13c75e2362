"""An image in any form is resized as its upright RGB form is."""

import io

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from vllm_qaic.features.multimodal.grids import resize

GRIDS, SIDE = [(2, 4), (4, 2)], 8
PIXELS = np.random.default_rng(0).integers(0, 256, (21, 45, 3), np.uint8)
PLANES = np.ascontiguousarray(np.moveaxis(PIXELS, -1, 0))


def assert_resized_as(given, rgb):
    expected = Image.fromarray(rgb).resize((32, 16), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(given, expected)


def test_a_photo_is_turned_upright_first():
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PIXELS)).save(file, "PNG", exif=exif)
    assert_resized_as(resize(Image.open(file), GRIDS, SIDE), PIXELS)


def test_a_palette_is_blended_as_colours():
    image = Image.fromarray(PIXELS).quantize(16)
    assert_resized_as(resize(image, GRIDS, SIDE), np.asarray(image.convert("RGB")))


@pytest.mark.parametrize("form", [Image.fromarray, np.asarray])
def test_transparent_pixels_become_white_first(form):
    opaque = PIXELS[..., :1] > 100
    rgba = np.concatenate([PIXELS, opaque * np.uint8(255)], axis=-1)
    assert_resized_as(resize(form(rgba), GRIDS, SIDE), np.where(opaque, PIXELS, np.uint8(255)))


@pytest.mark.parametrize("form", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("pixels", [PIXELS, PLANES, PLANES.astype(np.float32)])
def test_arrays_and_tensors_alone_in_a_list_or_in_a_batch(form, pixels):
    assert_resized_as(resize(form(pixels), GRIDS, SIDE), PIXELS)
    for several in ([form(pixels)], form(pixels[None])):
        [image] = resize(several, GRIDS, SIDE)
        assert_resized_as(image, PIXELS)


def test_a_grey_array():
    assert_resized_as(resize(PIXELS[..., 0], GRIDS, SIDE), PIXELS[..., [0, 0, 0]])


def test_fractions_keep_their_range():
    colour = np.float32([0.25, 0.5, 1])
    resized = resize(np.tile(colour, (21, 45, 1)), GRIDS, SIDE)
    np.testing.assert_allclose(resized, np.tile(colour, (16, 32, 1)), rtol=1e-6)


def test_vectors_are_left_alone():
    for vectors in (torch.zeros(8, 64), torch.zeros(2, 8, 64)):
        assert resize(vectors, GRIDS, SIDE) is vectors
