"""Small networks, data and comparisons that the tests share."""

import importlib.util
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from senet_gluon import Classifier, Preprocessing, se_resnet
from senet_gluon.backends.process_group import ProcessGroup
from senet_gluon.backends.task import TrainingTask
from senet_gluon.graph.tracing import get_named_parameters, get_parameter_values
from senet_gluon.objective import SINGLE_LABEL
from senet_gluon.runtime import mx

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests/fixtures"
COMMAND = [sys.executable, "-m", "senet_gluon"]
COLORS = {"blue": (30, 60, 200), "green": (40, 190, 50), "red": (210, 40, 30)}


def create_random_tensor(*shape, seed=0):
    return mx.nd.array(np.random.default_rng(seed).standard_normal(shape))


def randomize_parameters(net, example, seed=0):
    """Initialize with nothing left at its default, BatchNorm's statistics included."""
    net.initialize()
    with mx.autograd.train_mode():  # inference would leave the weights in a layout that set_data can't write
        net(example)
    random = np.random.default_rng(seed)
    for name, param in get_named_parameters(net).items():
        if name.endswith(("gamma", "running_var")):
            value = random.uniform(0.6, 1.2, param.shape)
        else:
            scale = np.prod(param.shape[1:]) ** -0.5 if len(param.shape) > 1 else 0.2
            value = scale * random.standard_normal(param.shape, np.float32)
        param.set_data(mx.nd.array(value))
    return net


def create_small_network(classes=3, **options):
    return se_resnet((1, 1), (8, 16), classes, "small", **{"reduction": 4, **options})


def create_small_classifier(size=16, **options):
    net = randomize_parameters(create_small_network(**options), create_random_tensor(1, 3, size, size))
    return Classifier(net, list(COLORS), Preprocessing(size, size, (120, 110, 100), (60, 50, 40)))


def assert_same_weights(first, second, tolerance=0):
    first, second = get_parameter_values(first), get_parameter_values(second)
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=0, atol=tolerance, err_msg=name)


def assert_close(actual, expected, tolerance=1e-4):
    """Within a fraction of the largest expected value."""
    actual, expected = (a.asnumpy() if hasattr(a, "asnumpy") else np.asarray(a) for a in (actual, expected))
    assert actual.shape == expected.shape
    assert abs(expected).max() > 0
    assert abs(actual - expected).max() <= tolerance * abs(expected).max()


def replace_sigmoid_with_softsign(graph):
    """A wrong pass."""
    for node in graph.sort_topologically():
        if node.get("act_type") == "sigmoid":
            node.attrs["act_type"] = "softsign"


def create_color_dataset(count, size=12, seed=0):
    """Noisy uint8 images, each of its class's color."""
    labels = np.arange(count) % 3
    pixels = np.array(list(COLORS.values()))[labels][:, None, None]
    pixels = pixels + np.random.default_rng(seed).normal(0, 25, (count, size, size, 3))
    return pixels.clip(0, 255).astype(np.uint8), labels


def write_image_directory(root, count=18, size=12, suffix="png", seed=0):
    for index, (pixels, label) in enumerate(zip(*create_color_dataset(count, size, seed))):
        directory = root / list(COLORS)[label]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / f"{index}.{suffix}")
    return root


def get_photo_path(name):
    """One of the photos that scikit-image ships."""
    return Path(importlib.util.find_spec("skimage").origin).parent / "data" / name


def run(*arguments, **options):
    return subprocess.run([str(a) for a in arguments], capture_output=True, text=True, timeout=300, **options)


def run_checked(*arguments, **options):
    result = run(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def run_python(code, **options):
    return run_checked(sys.executable, "-c", code, **options).stdout


def create_training_task(net, input_shape, **changes):
    task = TrainingTask(
        net,
        net,
        input_shape,
        3,
        False,
        SINGLE_LABEL,
        None,
        mx.optimizer.create("nag", momentum=0.9),
        [mx.cpu()],
        ProcessGroup(),
        0,
        "float32",
        True,
    )
    return replace(task, **changes)
