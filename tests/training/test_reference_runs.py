"""Whole runs against recorded weights. To record them again: python -m tests.training.test_reference_runs"""

import tempfile

import numpy as np
import pytest

import senet_gluon as sg
from tests.helpers import FIXTURES, create_color_dataset, create_small_network, get_parameter_values

OPTIONS = {"epochs": 2, "batch_size": 16, "precision": "float32", "ctx": "cpu"}


def train_from_scratch():
    return sg.fit(
        create_small_network(),
        create_color_dataset(48),
        val=create_color_dataset(12, seed=1),
        shift=1,
        erase=3,
        mixup=0.2,
        **OPTIONS,
    )


def fine_tune():
    images, labels = create_color_dataset(48, seed=2)
    with tempfile.TemporaryDirectory() as directory:
        data = (images, np.array(["b", "g", "r"])[labels])
        return sg.train(data, weights=FIXTURES / "release_0_2/run", out=directory, **OPTIONS)[0]


@pytest.mark.parametrize("run_training", [train_from_scratch, fine_tune])
def test_weights_match_the_recorded_run(run_training):
    """The tolerance is for the rounding of other processors. On the same one, the weights are identical."""
    expected, actual = (
        np.load(FIXTURES / f"{run_training.__name__}.npz"),
        get_parameter_values(run_training().net),
    )
    assert set(expected) == set(actual)
    for name, values in actual.items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-2, atol=5e-3, err_msg=name)


if __name__ == "__main__":
    for run_training in (train_from_scratch, fine_tune):
        np.savez_compressed(FIXTURES / run_training.__name__, **get_parameter_values(run_training().net))
