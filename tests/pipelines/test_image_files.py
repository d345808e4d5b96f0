import io
import struct

import numpy as np
import pytest
import tifffile
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from gradwire.errors import DataError
from gradwire.pipelines.classification.decoding import read_header, record_pixels
from gradwire.pipelines.classification.labelled import StoredExample
from gradwire.pipelines.io import image_files
from gradwire.pipelines.io.image_files import list_files, read_image
from tests.pipelines.image_sets import paletted, save, spot, texture

GREY, MASK = texture(0), spot(5)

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


ORIENTED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: np.transpose,
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).T,
    8: lambda a: np.rot90(a, -1),
}
"""How EXIF's orientations store an upright picture."""


def assert_every_reader_shows(path, expected, atol=0):
    content = path.read_bytes()
    for pixels in (read_image(path, 1), record_pixels(StoredExample(content, 0, "a"), 1)):
        np.testing.assert_allclose(pixels[..., 0].astype(int), expected, atol=atol)
    assert read_header(content).shape == (*expected.shape, 1)


@pytest.mark.parametrize("number", ORIENTED)
@pytest.mark.parametrize("kind", ["raw", "deflate", "16-bit", "png", "jpeg"])
def test_an_oriented_image_is_turned_once(tmp_path, kind, number):
    path, stored = tmp_path / "a", np.ascontiguousarray(ORIENTED[number](GREY))
    if kind in ("png", "jpeg"):
        exif = Image.Exif()
        exif[274] = number
        save(path, stored, format=kind, exif=exif, quality=100)
        assert read_header(path.read_bytes()).is_plain == (number == 1)
    else:
        tifffile.imwrite(
            path,
            stored.astype(np.uint16) * 257 if kind == "16-bit" else stored,
            compression="zlib" if kind == "deflate" else None,
            extratags=[(274, "H", 1, number, True)],
        )
    assert_every_reader_shows(path, GREY, atol=3 * (kind == "jpeg"))


def test_a_png_turned_by_xmp_is_not_left_to_tensorflow(tmp_path):
    text = PngInfo()
    text.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>')
    path = save(tmp_path / "a.png", np.rot90(GREY), pnginfo=text)
    assert_every_reader_shows(path, GREY)
    assert not read_header(path.read_bytes()).is_plain


@pytest.mark.parametrize("tag", [271, 282, 296, 306, 531, 34665, 34853])
@pytest.mark.parametrize(
    ("kind", "count"), [(1, 1), (2, 1), (2, 4), (3, 2), (4, 1), (7, 4), (11, 1)]
)
def test_a_mistyped_exif_tag_does_not_hide_the_orientation(tmp_path, tag, kind, count):
    entries = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", tag, kind, count, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    path = save(tmp_path / "a.jpg", np.rot90(GREY), exif=exif, quality=100)
    with image_files.quiet_decoders():
        assert_every_reader_shows(path, GREY, atol=3)


@pytest.mark.parametrize("exif", [b"junk", b"II*\0", b"II*\0\x08\0\0\0\x05"])
@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_unreadable_exif_leaves_the_image_as_stored(tmp_path, name, exif):
    path = save(tmp_path / name, GREY, exif=b"Exif\0\0" + exif, quality=100)
    with image_files.quiet_decoders():
        assert_every_reader_shows(path, GREY, atol=3)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(("step", "marked"), [(4, False), (4, True), (1, True)])
@pytest.mark.parametrize("order", [1, -1])
def test_a_tiffs_thumbnail_is_passed_over(tmp_path, order, step, marked, compression):
    thumbnail = np.dstack([MASK[::step, ::step]] * 3)
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for page, kind in [(GREY, 0), (thumbnail, int(marked))][::order]:
            tiff.write(page, subfiletype=kind, compression=compression)
    assert_every_reader_shows(tmp_path / "a.tif", GREY)


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_a_tiff_is_read_by_its_own_white(tmp_path, dtype, white, photometric, byteorder):
    levels = GREY if photometric == "minisblack" else 255 - GREY
    stored = (levels * (white / 255)).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric=photometric, byteorder=byteorder)
    assert_every_reader_shows(tmp_path / "a.tif", GREY)


@pytest.mark.parametrize("scale", [1, 257])
@pytest.mark.parametrize("dtype", ["i4", "u4"])
def test_32_bit_integers_hold_8_or_16_bits(tmp_path, dtype, scale):
    tifffile.imwrite(tmp_path / "a.tif", GREY.astype(dtype) * scale)
    assert_every_reader_shows(tmp_path / "a.tif", GREY)
