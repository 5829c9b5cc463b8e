"""All of Fashion-MNIST: the default command beside the best Gluon peer."""

import re
import statistics
import sys

import numpy as np

from benchmarks.harness import COMMAND, time_command
from benchmarks.networks import build
from senet_gluon import load_data
from senet_gluon.runtime import gluon, mx, release_idle_threads

SEEDS = (0, 1, 2)
TRAIN = [*COMMAND, "train", "fashion-mnist"]


def train_peer(epochs=6, batch_size=128):
    """gluoncv2's seresnet20_cifar10 in a bare loop, on a far shorter recipe than its own."""
    data = load_data("fashion-mnist")
    images, test = (
        ((p.store - 73.0) / 90).astype("f").transpose(0, 3, 1, 2) for p in (data.train, data.test)
    )
    targets = np.eye(10, dtype="f")[data.train.labels] * 0.9 + 0.01
    net = build("gluoncv2:seresnet20_cifar10", (batch_size, 1, 28, 28))
    net.hybridize(static_alloc=True, static_shape=True)
    for param in net.collect_params(".*(gamma|beta|bias)").values():
        param.wd_mult = 0
    trainer = gluon.Trainer(net.collect_params(), "nag", {"momentum": 0.9, "wd": 5e-4})
    loss, random = gluon.loss.SoftmaxCrossEntropyLoss(sparse_label=False), np.random.default_rng(0)
    steps = len(images) // batch_size
    for epoch in range(epochs):
        order = random.permutation(len(images))[: steps * batch_size]
        for step, chosen in enumerate(order.reshape(steps, batch_size), epoch * steps):
            x, flipped = images[chosen], (chosen + epoch) % 2 == 1
            x[flipped] = x[flipped, :, :, ::-1]
            release_idle_threads()
            with mx.autograd.record():
                value = loss(net(mx.nd.array(x)), mx.nd.array(targets[chosen]))
            value.backward()
            trainer.set_learning_rate(np.interp(step / (epochs * steps), [0, 0.2, 1], [0.01, 0.2, 0]))
            trainer.step(batch_size)
            mx.nd.waitall()
    answers = np.concatenate([net(mx.nd.array(x)).asnumpy().argmax(axis=1) for x in np.split(test, 100)])
    print(f"Accuracy: {(answers == data.test.labels).mean():.2%}")


def report(title, commands):
    runs = [time_command(*command) for command in commands]
    scores = [float(re.search(r"Accuracy: ([\d.]+)%", output)[1]) for _, output in runs]
    spread = f" ± {statistics.stdev(scores):.2f} {scores}" if len(scores) > 1 else ""
    seconds = [round(durations) for durations, _ in runs]
    print(f"  {title:<32}{statistics.mean(scores):.2f}%{spread} in {seconds} s", flush=True)


def main(temporary_directory, peers):
    load_data("fashion-mnist")  # the download isn't time_command
    print("\nTest accuracy and wall time of the whole command")
    for flags in ([], ["--epochs", "4"]):
        commands = [
            [*TRAIN, *flags, "--seed", seed, "--out", temporary_directory / f"{len(flags)}-{seed}"]
            for seed in SEEDS
        ]
        report(" ".join(["train", *flags]), commands)
    report(
        "gluoncv2 seresnet20_cifar10",
        [[sys.executable, "-c", "import benchmarks.accuracy as a; a.train_peer()"]],
    )
