"""The defaults, on real data that they weren't tuned on. It needs scikit-learn and scikit-image."""

import numpy as np
import skimage.data
from PIL import Image

from benchmarks.harness import COMMAND, time_command


def main(temporary_directory, peers):
    from sklearn.datasets import load_digits

    digits, faces = load_digits(), skimage.data.lfw_subset()
    sets = {
        "1,797 UCI handwritten digits, 8x8": (digits.images / 16, digits.target),
        "200 LFW faces and backgrounds, 25x25": (faces, np.repeat(["face", "background"], 100)),
    }
    print("\n`train DIRECTORY` with no options")
    for number, (title, (images, labels)) in enumerate(sets.items()):
        for index, (image, label) in enumerate(zip(images, labels)):
            directory = temporary_directory / f"data{number}" / str(label)
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray((255 * image).round().astype(np.uint8)).save(directory / f"{index}.png")
        seconds, output = time_command(
            *COMMAND,
            "train",
            temporary_directory / f"data{number}",
            "--out",
            temporary_directory / f"run{number}",
        )
        print(f"  {title}: {output.splitlines()[0]}, {seconds:.0f} s", flush=True)
