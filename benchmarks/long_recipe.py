"""All of Fashion-MNIST, with more time to spend."""

from benchmarks.accuracy import TRAIN, report

OPTIONS = ["--model", "se_resnet_large", "--epochs", "24", "--erase", "12", "--focus", "2"]


def main(temporary_directory, peers):
    print("\nTest accuracy and wall time of the whole command")
    report(" ".join(OPTIONS) + " ", [[*TRAIN, *OPTIONS, "--out", temporary_directory / "run"]])
