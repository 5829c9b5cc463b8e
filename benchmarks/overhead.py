"""`fit` against the bare step, and two MPI ranks against two threads."""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.files import write_photos
from benchmarks.harness import COMMAND, time_command
from senet_gluon import accelerate, fit, get_model, load_data
from senet_gluon.runtime import gluon, mx


def measure_bare_rate(net, shape, steps):
    """Images a second of forward, loss, backward and update, on a batch that is already in place."""
    x, labels = mx.nd.random.normal(shape=shape), mx.nd.zeros(shape[0])
    fast, loss, times = accelerate(net, x), gluon.loss.SoftmaxCrossEntropyLoss(), []
    trainer = gluon.Trainer(net.collect_params(), "muon", {"learning_rate": 0.01, "wd": 5e-4})
    for _ in range(steps):
        start = time.perf_counter()
        with mx.autograd.record():
            value = loss(fast(x), labels)
        value.backward()
        trainer.step(shape[0])
        mx.nd.waitall()
        times.append(time.perf_counter() - start)
    return shape[0] / np.mean(times[2:])


def main(temporary_directory, peers):
    photos = load_data(write_photos(temporary_directory / "photos", 160, (500, 375)), holdout=0)
    print("\nImages a second")
    for title, name, data, batch, channels, steps, rounds in [
        ("in memory", "se_resnet_small", load_data(), 128, 1, 60, 7),
        ("JPEG directory", "se_resnet18", photos, 32, 3, 5, 3),
    ]:
        net, speeds = get_model(name, len(data.labels), channels), []
        for _ in range(rounds):  # in turns, since the machine's speed drifts
            model = fit(net, data, epochs=2, batch_size=batch, first_size=1)
            bare = measure_bare_rate(net, (batch, *model.preprocessing.shape), steps)
            speeds.append((model.history[1]["images_per_second"], bare))
        whole, bare = np.median(speeds, axis=0)
        print(
            f"  {name}, {title}: fit {whole:.1f}, bare step {bare:.1f}: {bare / whole:.2f}x the time",
            flush=True,
        )
    for title, launcher in (
        ("one process", []),
        ("two ranks", [Path(sys.executable).with_name("mpiexec"), "-n", 2]),
    ):
        time_command(
            "env",
            "-u",
            "OMP_NUM_THREADS",
            *launcher,
            *COMMAND,
            "train",
            "--epochs",
            3,
            "--out",
            temporary_directory / title,
        )
        rows = map(json.loads, (temporary_directory / title / "metrics.jsonl").read_text().splitlines()[1:])
        print(f"  the default model, {title}: {statistics.mean(r['images_per_second'] for r in rows):.0f}")
