"""Images as class directories. SENET_GLUON_DATA names a directory with `flower_photos` and `imagenet`."""

import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from senet_gluon import load_data


def get_data_directory(name):
    directory = Path(os.environ.get("SENET_GLUON_DATA", "."), name)
    if not directory.is_dir():
        raise SystemExit(
            f"{directory} is missing. SENET_GLUON_DATA must name the directory that holds {name}."
        )
    return directory


def copy_flowers(root, count=200):
    """So many of each class to train on, and as many others to score."""
    random = np.random.default_rng(0)
    for directory in sorted(get_data_directory("flower_photos").glob("*/")):
        files = random.permutation(sorted(directory.glob("*.jpg")))
        for part, chosen in (("train", files[:count]), ("test", files[count : 2 * count])):
            (root / part / directory.name).mkdir(parents=True)
            for file in chosen:
                shutil.copy(file, root / part / directory.name)
    return root


def write_first_images(root, source, count):
    """The first images of a named set's training and test parts."""
    data = load_data(source)
    for part, samples in (("train", data.train), ("test", data.test)):
        for index in range(count):
            directory = root / part / f"{samples.labels[index]:02}"
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(samples.get_source(index).squeeze()).save(directory / f"{index}.png")
    return root
