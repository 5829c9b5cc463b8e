"""`fit`'s rate on the first GPU against the bare step's, on small images and on cached photos."""

import time

import numpy as np

from benchmarks.gpu_step import create_backend
from benchmarks.photos import get_data_directory
from senet_gluon import fit, get_model, load_data


def measure_bare_rate(net, shape, step_count):
    backend, batch = create_backend(net, shape, "muon", compiles=False)
    for _ in range(2):  # the first round captures the step
        start = time.perf_counter()
        for step in range(step_count):
            backend.run_step(batch, 1e-3, step)
        backend.collect_step_outputs()
    return step_count * shape[0] / (time.perf_counter() - start)


def main(temporary_directory, peers):
    print("\nImages a second")
    for name, source, step_count in [
        ("se_resnet_wide", "cifar-100-binary", 400),
        ("se_resnet50", "flower_photos", 20),
    ]:
        data = load_data(get_data_directory(source))
        model = fit(
            get_model(name, len(data.labels)), data, epochs=4, batch_size=128, first_size=1, ctx="gpu:0"
        )
        rate = np.median([row["images_per_second"] for row in model.history[1:]])
        bare = measure_bare_rate(
            get_model(name, len(data.labels)), (128, *model.preprocessing.shape), step_count
        )
        print(f"  {name} on {source}: fit {rate:.0f}, bare step {bare:.0f}: {rate / bare:.0%}", flush=True)
