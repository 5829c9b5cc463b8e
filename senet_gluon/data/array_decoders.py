"""Decoders for the files whose bit depth or bands Pillow would reduce. They return HW or HWC arrays."""

import io
from typing import TYPE_CHECKING

import numpy as np
from PIL import ImageFile

if TYPE_CHECKING:
    import tifffile

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def decode_tiff(content: bytes, max_pixels: int) -> tuple[np.ndarray, int] | None:
    """The first page and its EXIF orientation, or None for the layouts that Pillow decodes in full."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        if not len(file.pages):
            raise ValueError("the TIFF file is truncated or has no image")
        page, kinds = file.pages.first, tifffile.PHOTOMETRIC
        is_gray = page.photometric in (kinds.MINISBLACK, kinds.MINISWHITE)
        band_count = page.samplesperpixel - _has_alpha(page)
        if not (is_gray or page.photometric == kinds.RGB):
            return None
        if band_count not in (1, 3):
            raise ValueError(f"it has {band_count} bands, where a gray or RGB image was expected")
        if page.bitspersample <= 8 and page.sampleformat == 1 and band_count == (1 if is_gray else 3):
            return None
        pixels = _read_page(page, max_pixels)
        if page.photometric == kinds.MINISWHITE and pixels.dtype.kind == "u":
            pixels = 2**page.bitspersample - 1 - pixels
        return pixels, int(page.tags.valueof("Orientation", 1))


def _read_page(page: "tifffile.TiffPage", max_pixels: int) -> np.ndarray:
    if page.imagewidth * page.imagelength * max(1, page.samplesperpixel // 4) > max_pixels:
        raise ValueError(f"{page.imagewidth}x{page.imagelength} is over the limit of {max_pixels:,} pixels")
    pixels = page.asarray()
    return np.moveaxis(pixels, 0, -1) if page.axes.startswith("S") else pixels


def decode_bands(content: bytes, max_pixels: int) -> np.ndarray:
    """The first page as CHW, at its full bit depth and without alpha."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        if not len(file.pages):
            raise ValueError("the TIFF file is truncated or has no image")
        page = file.pages.first
        if page.photometric not in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB):
            raise ValueError("its channels are a color model, not bands")
        bands = np.moveaxis(np.atleast_3d(_read_page(page, max_pixels)), -1, 0)
        return bands[:-1] if _has_alpha(page) else bands


def _has_alpha(page: "tifffile.TiffPage") -> bool:
    return bool(page.extrasamples and page.extrasamples[-1])  # 0 is "unspecified"


def decode_high_bit_depth(image: ImageFile.ImageFile, content: bytes) -> np.ndarray | None:
    """For a file with several channels of over 8 bits, of which Pillow keeps only the high byte."""
    if image.mode not in ("RGB", "RGBA", "LA") or not image.tile:
        return None
    _, _, offset, arguments = image.tile[0]
    if (
        image.format == "PPM"
        and content.startswith(b"P6")
        and isinstance(arguments, tuple)
        and int(arguments[-1] or 0) > 255
    ):
        return (
            np.frombuffer(content, ">u2", image.height * image.width * 3, offset)
            .reshape(image.height, -1, 3)
            .astype(np.uint16)
        )
    if image.format == "JPEG2000" or (image.format == "PNG" and ";16" in str(arguments)):
        import imagecodecs

        return (imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode)(content)
    return None
