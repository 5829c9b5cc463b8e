"""Signals, volumes and regression, each trained, exported and reloaded, beside a simple baseline."""

import time

import numpy as np

import senet_gluon as sg
from benchmarks.photos import get_data_directory
from senet_gluon.runtime import gluon, mx


def read_ucr(name, split):
    text = (get_data_directory("ucr") / f"{name}_{split}.ts").read_text().partition("@data")[2]
    rows = [line.split(":") for line in text.split()]
    return np.array([[row[0].split(",")] for row in rows], np.float32), np.array(
        [row[1] for row in rows], float
    )


def create_volumes(count, seed):
    """A ball or a cube of equal volume, anywhere in noise."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 2
    offsets = abs(np.indices((14, 14, 14)) - random.uniform(5, 9, (count, 3, 1, 1, 1)))
    shapes = np.where(
        labels[:, None, None, None], offsets.max(axis=1) < 3.22, np.linalg.norm(offsets, axis=1) < 4
    )
    return (shapes + random.normal(0, 0.3, shapes.shape))[:, None].astype(np.float32), labels


def time_signal_steps():
    import torch

    class TorchBlock(torch.nn.Module):
        def __init__(self, inputs, width, stride):
            super().__init__()
            layers = torch.nn
            self.branch = layers.Sequential(
                layers.Conv1d(inputs, width, 3, stride, 1, bias=False),
                layers.BatchNorm1d(width),
                layers.ReLU(),
                layers.Conv1d(width, width, 3, 1, 1, bias=False),
                layers.BatchNorm1d(width),
            )
            self.gate = layers.Sequential(
                layers.Linear(width, width // 16),
                layers.ReLU(),
                layers.Linear(width // 16, width),
                layers.Sigmoid(),
            )
            projection = [layers.Conv1d(inputs, width, 1, stride, bias=False), layers.BatchNorm1d(width)]
            self.shortcut = layers.Sequential(*projection[: 2 * (stride > 1)])

        def forward(self, x):
            y = self.branch(x)
            return (y * self.gate(y.mean(2))[..., None] + self.shortcut(x)).relu()

    def create_step(reduction):
        net, x = (
            sg.get_model("se_resnet10", 5, 1, spatial_dims=1, reduction=reduction),
            mx.nd.random.normal(shape=(32, 1, 1024)),
        )
        net.initialize()
        fast, loss = sg.accelerate(net, x), gluon.loss.SoftmaxCrossEntropyLoss()

        def step():
            with mx.autograd.record():
                value = loss(fast(x), mx.nd.zeros(32))
            value.backward()
            mx.nd.waitall()

        return step

    layers, inputs = torch.nn, torch.randn(32, 1, 1024)
    stem = [
        layers.Conv1d(1, 64, 7, 2, 3, bias=False),
        layers.BatchNorm1d(64),
        layers.ReLU(),
        layers.MaxPool1d(3, 2, 1),
    ]
    blocks = [TorchBlock(*each) for each in [(64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)]]
    peer = layers.Sequential(
        *stem, *blocks, layers.AdaptiveAvgPool1d(1), layers.Flatten(), layers.Linear(512, 5)
    )
    steps = {
        "SE": create_step(16),
        "baseline": create_step(None),
        "PyTorch": lambda: layers.functional.cross_entropy(
            peer(inputs), torch.zeros(32, dtype=int)
        ).backward(),
    }
    seconds = {name: [] for name in steps}
    for name in [name for name in steps for _ in range(6)] * 3:
        start = time.perf_counter()
        steps[name]()
        seconds[name].append(time.perf_counter() - start)
    print("1D step in ms:", {name: round(1000 * np.median(values)) for name, values in seconds.items()})


def main(temporary_directory, peers):
    from sklearn.linear_model import RidgeCV
    from sklearn.neighbors import KNeighborsClassifier

    jobs = {name: (read_ucr(name, "TRAIN"), read_ucr(name, "TEST")) for name in ("OSULeaf", "Tecator")}
    for name, (data, test) in (jobs | {"volumes": (create_volumes(200, 0), create_volumes(200, 1))}).items():
        start, is_regression = time.perf_counter(), name == "Tecator"
        model, _ = sg.train(
            data, objective="regression" if is_regression else None, out=temporary_directory / name
        )
        scores = sg.evaluate(sg.export(model, temporary_directory / f"{name}-onnx", format="onnx"), test)
        baseline = (RidgeCV(np.logspace(-6, 2)) if is_regression else KNeighborsClassifier(1)).fit(
            data[0].reshape(len(data[1]), -1), data[1]
        )
        print(
            f"{name}: {scores[model.objective.metric]:.3f} in {time.perf_counter() - start:.0f} s; "
            f"baseline {baseline.score(test[0].reshape(len(test[1]), -1), test[1]):.3f}"
        )
    time_signal_steps()
