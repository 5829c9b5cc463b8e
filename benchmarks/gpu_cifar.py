"""CIFAR-100 to 70% on the first GPU: our whole command, beside a conventional PyTorch script."""

import sys

from benchmarks.harness import COMMAND, report_accuracy
from benchmarks.photos import get_data_directory


def main(temporary_directory, peers):
    data = get_data_directory("cifar-100-binary")
    print("\nCIFAR-100")
    for index, flags in enumerate([[], ["--epochs", "20", "--batch-size", "256"]]):
        output = ["--out", temporary_directory / str(index)]
        report_accuracy(" ".join(["train", *flags]), *COMMAND, "train", data, *flags, *output)
    for epochs in (8, 12):
        report_accuracy(
            f"PyTorch ResNet-18, {epochs} epochs",
            peers or sys.executable,
            "-m",
            "benchmarks.cifar_peer",
            data,
            epochs,
        )
