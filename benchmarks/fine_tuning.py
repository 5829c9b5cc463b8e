"""`train --pretrained`, with and without `--quick`, beside timm: whole commands, scoring included."""

from benchmarks.harness import COMMAND, PEER_SETTINGS, report_accuracy
from benchmarks.photos import copy_flowers, get_data_directory, write_first_images
from senet_gluon.environment.cpu_features import has_native_bfloat16

PEER_LEARNING_RATE = 1e-3  # more accurate than 3e-4 and 3e-3 on each data set


def compare_on(title, data, peers):
    print(f"\n{title}")
    for flags in (["--pretrained", "--quick"], ["--pretrained"]):
        report_accuracy(" ".join(flags), *COMMAND, "train", data, *flags, "--out", f"{data}{len(flags)}")
    for rate in (0, PEER_LEARNING_RATE) if peers else ():
        label = f"timm, all layers at {rate:g}" if rate else "timm, frozen with a logistic head"
        peer = [*PEER_SETTINGS, peers, "-m", "benchmarks.timm_peer"]
        report_accuracy(label, *peer, data, rate, int(has_native_bfloat16()))


def main(temporary_directory, peers):
    photos = copy_flowers(temporary_directory / "flowers")
    compare_on("1,000 flowers", photos, peers)
    compare_on(
        "1,000 Fashion-MNIST images", write_first_images(temporary_directory / "fashion", None, 1000), peers
    )
    compare_on(
        "2,000 CIFAR-100 images",
        write_first_images(temporary_directory / "cifar", get_data_directory("cifar-100-binary"), 2000),
        peers,
    )
