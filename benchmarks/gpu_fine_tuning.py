"""Fine-tuning on 1,000 flowers on the first GPU, beside timm: whole commands, scoring included."""

import sys

from benchmarks.fine_tuning import compare_on
from benchmarks.photos import copy_flowers


def main(temporary_directory, peers):
    compare_on("1,000 flowers", copy_flowers(temporary_directory / "flowers"), peers or sys.executable)
