import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFile, ImageOps

from senet_gluon import Preprocessing, SenetError, import_gluoncv
from senet_gluon.data.decoding import decode
from tests.helpers import get_photo_path

RGB = Preprocessing(24, 24, (0, 0, 0), (1, 1, 1), 0.875)
CAT = Image.open(get_photo_path("chelsea.png")).resize((60, 40))
GRAY = CAT.convert("L")


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def pixels(source, preprocessing=RGB):
    return preprocessing.load_image(source).astype(int)


SIXTEEN = Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257)
FORMS = {
    "bmp": (saved(CAT, "BMP"), CAT),
    "tiff": (saved(CAT, "TIFF"), CAT),
    "webp": (saved(CAT, "WEBP", lossless=True), CAT),
    "gif": (saved(CAT.quantize(), "GIF"), CAT.quantize().convert("RGB")),
    "palette": (saved(CAT.quantize(), "PNG"), CAT.quantize().convert("RGB")),
    "cmyk": (saved(CAT.convert("CMYK"), "TIFF"), CAT),
    "opaque alpha": (saved(CAT.convert("RGBA"), "PNG"), CAT),
    "clear alpha": (saved(Image.new("RGBA", (9, 9), (9, 9, 9, 0)), "PNG"), Image.new("RGB", (9, 9), "white")),
    "gray": (saved(GRAY, "PNG"), GRAY.convert("RGB")),
    "gray alpha": (saved(GRAY.convert("LA"), "PNG"), GRAY),
    "16-bit png": (saved(SIXTEEN, "PNG"), GRAY),
    "16-bit tiff": (saved(SIXTEEN, "TIFF"), GRAY),
    "large color profile": (saved(CAT, "PNG", icc_profile=bytes(1_500_000)), CAT),
    "array": (np.asarray(CAT), CAT),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_copys_tensor(form):
    source, clean = FORMS[form]
    assert (pixels(source) == pixels(saved(clean, "PNG"))).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_exif_rotation(orientation, kind):
    upright = CAT.resize((480, 320)) if kind == "JPEG" else CAT  # large enough to be decoded shrunk
    stored = upright.copy()
    stored.getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)  # the inverse turn
    stored, exif = ImageOps.exif_transpose(stored), Image.Exif()
    exif[0x0112] = orientation
    options = {"JPEG": {"quality": 98, "subsampling": 0}, "WEBP": {"lossless": True}}.get(kind, {})
    difference = abs(pixels(saved(stored, kind, exif=exif, **options)) - pixels(upright))
    assert difference.max() <= (4 if kind == "JPEG" else 0)


@pytest.mark.parametrize(("tag", "text"), [(282, b"72"), (296, b"2")])
def test_a_mistyped_exif_tag_does_not_stop_the_rotation(tag, text):
    jpeg = saved(CAT, "JPEG")
    entries = struct.pack("<HHI4s", 274, 3, 1, b"\6") + struct.pack("<HHI4s", tag, 2, len(text) + 1, text)
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + entries + bytes(4)
    odd = jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + jpeg[2:]
    assert (pixels(odd) == pixels(Image.open(io.BytesIO(jpeg)).rotate(-90, expand=True))).all()


@pytest.mark.parametrize("kind", ["png", "tiff", "big-endian tiff", "compressed tiff"])
def test_16_bit_color_keeps_its_low_bytes(kind):
    values, file = np.random.default_rng(0).integers(4096, size=(5, 7, 3), dtype=np.uint16), io.BytesIO()
    if kind == "png":
        rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
        file.write(b"\x89PNG\r\n\x1a\n")
        for chunk in (b"IHDR" + struct.pack(">IIBBxxx", 7, 5, 16, 2), b"IDAT" + zlib.compress(rows), b"IEND"):
            file.write(struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)))
    else:
        options = {
            "byteorder": ">" if "big" in kind else "<",
            "compression": "zlib" if "comp" in kind else None,
        }
        tifffile.imwrite(file, values, photometric="rgb", **options)
    assert (decode(file.getvalue(), kind).image == values).all()


@pytest.mark.parametrize(
    ("value", "cause"), [(np.int32(-1000), "-1000"), (np.float32(0.5), "0.5"), (np.uint16(900), "900")]
)
def test_a_model_with_no_range_does_not_guess_one(value, cause):
    with pytest.raises(SenetError, match=f"{cause}.*value_range"):
        RGB.load_image(Image.fromarray(np.full((8, 8), value)))


def test_cmyk_jpeg():
    assert abs(pixels(saved(CAT.convert("CMYK"), "JPEG", quality=98)) - pixels(CAT)).max() <= 4


def test_the_crop_is_a_resize_and_then_a_center_crop():
    random = np.random.default_rng(0)
    for width, height, size in random.integers(20, 200, (40, 3)).tolist():
        image, short = CAT.resize((width, height)), int(size / 0.9)
        resized = image.resize([short * side // min(width, height) for side in image.size], Image.BICUBIC)
        left, top = (round((side - size) / 2) for side in resized.size)
        expected = np.asarray(resized.crop((left, top, left + size, top + size)))
        actual = pixels(image, Preprocessing(size, size, (0, 0, 0), (1, 1, 1), 0.9, "bicubic"))
        assert abs(actual - expected).max() <= 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_truncated_file_is_an_error_even_after_gluoncv_relaxed_pillow(kind):
    import_gluoncv()
    content = saved(CAT, kind)
    with pytest.raises(SenetError, match=r"cat\.img"):
        RGB.load_image(content[: len(content) * 3 // 4], "cat.img")
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    content = bytearray(saved(CAT, "PNG"))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(SenetError, match="limit"):
        RGB.load_image(bytes(content))


def test_floats_are_not_guessed_at():
    with pytest.raises(SenetError, match="uint8"):
        RGB.load_image(np.ones((24, 24, 3)))
