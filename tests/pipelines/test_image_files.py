import io

import numpy as np
import pytest
from PIL import Image

from gradwire.errors import DataError
from gradwire.pipelines import image_files
from gradwire.pipelines.image_files import list_files, read_image
from gradwire.pipelines.segmentation.masks import read_mask
from tests.pipelines.image_sets import save, spot, texture

GREY, MASK = texture(0), spot(5)
DEFECT = MASK > 0


def paletted(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8), "P")
    image.putpalette(np.ravel(colours).tolist())
    return image


def painted(inside, outside):
    return np.where(DEFECT[..., None], inside, outside).astype(np.uint8)


IMAGES = {
    "grey": (GREY, "PNG"),
    "rgb": (np.dstack([GREY] * 3), "BMP"),
    "rgba": (np.dstack([GREY] * 3 + [MASK]), "PNG"),
    "grey with alpha": (np.dstack([GREY, MASK]), "PNG"),
    "palette": (paletted(255 - GREY, np.arange(255, -1, -1).repeat(3)), "PNG"),
    "16-bit": (GREY.astype(np.uint16) * 257, "PNG"),
    "16-bit tiff": (GREY.astype(np.uint16) * 257, "TIFF"),
    "float": (GREY.astype(np.float32) / 255, "TIFF"),
    "cmyk": (Image.fromarray(GREY).convert("CMYK"), "TIFF"),
}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("kind", IMAGES)
def test_images_are_decoded_by_content_to_the_models_channels(tmp_path, kind, channels):
    pixels, stored_as = IMAGES[kind]
    image = read_image(save(tmp_path / "a.JPG", pixels, format=stored_as), channels)
    assert image.dtype == np.uint8
    np.testing.assert_array_equal(image, np.dstack([GREY] * channels))


def test_a_cmyk_jpeg_keeps_its_colour(tmp_path):
    orange = Image.new("RGB", (8, 8), (250, 120, 10)).convert("CMYK")
    image = read_image(save(tmp_path / "a.jpg", orange, quality=95), 3)
    np.testing.assert_allclose(image[4, 4], (250, 120, 10), atol=3)


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save(tmp_path / "a.jpg", np.rot90(GREY), exif=exif, quality=100)
    np.testing.assert_allclose(read_image(path, 1)[..., 0].astype(int), GREY, atol=3)


def encoded(pixels, stored_as, **options):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, stored_as, **options)
    return stream.getvalue()


UNREADABLE = {
    "is empty": b"",
    "not an image": b"<html>not found</html>",
    "truncated": encoded(GREY, "JPEG")[:-200],
    "cannot be read": encoded(GREY, "PNG")[:300],
    "several frames": encoded(GREY, "TIFF", save_all=True, append_images=[Image.fromarray(MASK)]),
    "between 0 and 1": encoded(GREY.astype(np.float32), "TIFF"),
    "Cut it into parts": b"P5 9000 9000 255 ",
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_errors_name_the_file_and_the_cause(tmp_path, cause):
    (tmp_path / "bad.png").write_bytes(UNREADABLE[cause])
    with pytest.raises(DataError, match=rf"bad\.png: .*{cause}"):
        read_image(tmp_path / "bad.png", 1)


def test_an_image_at_the_pixel_limit_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(image_files, "MAX_PIXELS", GREY.size)
    assert read_image(save(tmp_path / "a.png", GREY), 1).size == GREY.size


def test_listing_passes_over_stray_files_and_survives_a_link_loop(tmp_path):
    for name in ("10.PNG", "2.png", "sub/no_suffix", "._2.png", ".cache/3.png", "__MACOSX/4.png"):
        save(tmp_path / name, GREY, format="PNG")
    for name in (".DS_Store", "Thumbs.db", "broken.jpg"):
        (tmp_path / name).write_bytes(b"\0\1")
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    images, others = list_files(tmp_path)
    assert [path.name for path in images] == ["2.png", "10.PNG", "broken.jpg", "no_suffix"]
    assert [path.name for path in others] == ["Thumbs.db"]


MASKS = {
    "0/255": MASK,
    "0/1": MASK // 255,
    "one bit": DEFECT,
    "class numbers": (DEFECT * (1 + np.arange(32) % 3)).astype(np.uint8),
    "16-bit 0/1": DEFECT.astype(np.uint16),
    "16-bit 0/255": MASK.astype(np.uint16),
    "16-bit 0/1000": DEFECT.astype(np.uint16) * 1000,
    "16-bit 0/65535": MASK.astype(np.uint16) * 257,
    "float 0/1": DEFECT.astype(np.float32),
    "float 0/255": MASK.astype(np.float32),
    "rgb 0/1": painted([1, 1, 1], 0),
    "dark blue on black": painted([0, 0, 64], 0),
    "palette of classes": paletted(DEFECT, [(0, 0, 0), (128, 0, 0)]),
    "palette with white first": paletted(~DEFECT, [(255, 255, 255), (0, 0, 0)]),
    "palette without black": paletted(DEFECT, [(68, 1, 84), (253, 231, 37)]),
    "opaque rgba": painted([255] * 4, [0, 0, 0, 255]),
    "black on transparent": painted([0, 0, 0, 255], [255, 255, 255, 0]),
    "white on transparent": painted([255] * 4, [255, 255, 255, 0]),
    "faint red on transparent": painted([255, 0, 0, 90], 0),
}


@pytest.mark.parametrize("kind", MASKS)
def test_masks_come_out_as_0_and_255(tmp_path, kind):
    path = tmp_path / ("mask.tif" if kind.startswith("float") else "mask.png")
    np.testing.assert_array_equal(read_mask(save(path, MASKS[kind])), MASK)


def test_soft_masks_keep_their_levels_and_jpeg_masks_their_shape(tmp_path):
    soft = np.where(DEFECT, GREY, 0).astype(np.uint8)
    np.testing.assert_array_equal(read_mask(save(tmp_path / "a.png", soft)), soft)
    np.testing.assert_array_equal(read_mask(save(tmp_path / "a.jpg", MASK)) >= 128, DEFECT)


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (GREY, "like a photograph"),
        (GREY // 2 * DEFECT, "no pixel of this mask reaches"),
        (MASK // 255 + 1, "class numbers from 0"),
        (np.where(spot(9) > 0, 255, DEFECT).astype(np.uint8), "'ignore'"),
        (painted([255, 0, 0], 255), "black background"),
    ],
)
def test_ambiguous_masks_are_refused(tmp_path, pixels, cause):
    with pytest.raises(DataError, match=cause):
        read_mask(save(tmp_path / "mask.png", pixels))
