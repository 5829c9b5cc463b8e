"""Directories of image files to measure on."""

import os
from pathlib import Path

import skimage.data
from PIL import Image


def write_photos(root, count, size):
    """JPEGs in four classes: real photos, scaled to `size` and linked many times over."""
    root = Path(root)
    for number, name in enumerate(("astronaut", "chelsea", "coffee", "rocket")):
        (root / name).mkdir(parents=True)
        first = root / name / "0.jpg"
        for index in range(count // 4 + (number < count % 4)):
            if index:
                os.link(first, first.with_stem(str(index)))
            else:
                Image.fromarray(getattr(skimage.data, name)()).resize(size).save(first, quality=90)
    return root
