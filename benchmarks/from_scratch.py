"""The defaults for color images, from scratch. The runs on flowers have a fifteenth of their epochs."""

import time

from benchmarks.photos import get_data_directory
from senet_gluon import load_data, train


def report(title, data, out, **options):
    start = time.process_time()
    model, _ = train(data, out=out, **options)
    print(f"  {title:<44}{model.scores['top1']:.2%} in {time.process_time() - start:.0f} CPU s", flush=True)


def main(temporary_directory, peers):
    print("\nFrom scratch")
    flowers = load_data(get_data_directory("flower_photos"))
    report("flowers, the default", flowers, temporary_directory / "default", epochs=3)
    untuned = {"model": "se_resnet18", "first_size": 1, "norm_rate": 1, "epochs": 2}
    report("flowers, se_resnet18 at the full size", flowers, temporary_directory / "full", **untuned)
    report("CIFAR-100, the default", "cifar100", temporary_directory / "cifar")
