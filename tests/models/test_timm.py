import gzip
import json
import os

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from senet_gluon import SenetError, load
from senet_gluon.imagenet import get_imagenet_classes
from senet_gluon.models.timm_names import ARCHITECTURES
from senet_gluon.runtime import mx
from tests.fixtures.make_timm_logits import FIXTURE, NAMES, REAL, seeded_images, seeded_tensor
from tests.helpers import COMMAND, assert_close, get_photo_path, run

TIMM = json.loads(gzip.decompress(FIXTURE.read_bytes()))
SETTINGS = {"input_size": [3, 64, 72], "interpolation": "bicubic", "crop_pct": 0.9}
SETTINGS |= {"mean": [0.5, 0.4, 0.2], "std": [0.2, 0.2, 0.4]}


def write_checkpoint(directory, name, edit=lambda tensors: None, **config):
    tensors = {key: np.asarray(seeded_tensor(key, shape)) for key, shape in TIMM[name]["shapes"].items()}
    for key, factor in TIMM[name]["variances"].items():
        tensors[key] *= factor
        tensors[key.replace("_var", "_mean")] *= factor**0.5
    edit(tensors)
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    config = {"architecture": name, "num_classes": 10, "pretrained_cfg": SETTINGS} | config
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def test_every_architecture_has_reference_logits():
    assert sorted(ARCHITECTURES) == sorted(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_logits_match_timm(name, tmp_path):
    model = load(write_checkpoint(tmp_path, name))
    (tmp_path / "model.safetensors").unlink()
    assert_close(model.net(mx.nd.array(seeded_images())), TIMM[name]["logits"])
    first, second = np.array(TIMM[name]["logits"])
    assert abs(first - second).max() > 1e-3 * abs(first).max(), "the fixture couldn't fail"
    assert model.preprocessing.mean == (127.5, 102, 51)
    assert (model.preprocessing.crop_fraction, model.preprocessing.interpolation) == (0.9, "bicubic")


@pytest.mark.parametrize("name", REAL)
def test_real_checkpoints_match_timm_and_name_a_cat(name, hub):
    model = load(f"timm/{name}")
    assert "cat" in model.predict(get_photo_path("chelsea.png")).label
    assert_close(model.net(mx.nd.array(seeded_images())), TIMM[name]["logits"])


@pytest.mark.parametrize(
    ("edit", "config", "message"),
    [
        (lambda t: t.pop("layer1.0.bn1.bias"), {}, "lacks.*layer1.0.bn1.bias"),
        (lambda t: t.update(extra=np.ones(1, "f")), {}, "left over.*extra"),
        (lambda t: t.update({"conv1.weight": np.ones((64, 4, 7, 7), "f")}), {}, "conv1.weight has shape"),
        (lambda t: None, {"architecture": "resnet18d"}, "resnet18d"),
        (lambda t: None, {"model_args": {"output_stride": 8}}, "output_stride"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_named(edit, config, message, tmp_path):
    with pytest.raises(SenetError, match=message):
        load(write_checkpoint(tmp_path, "resnet18", edit, **config))


def test_a_failed_download_is_one_message(server, tmp_path):
    env = os.environ | {"HF_ENDPOINT": server[1], "HF_HOME": str(tmp_path / "cache")}
    result = run(*COMMAND, "predict", "timm/absent", "cat.png", env=env)
    assert result.returncode == 1
    assert "Can't download timm/absent" in result.stderr and "Traceback" not in result.stderr


def test_bfloat16_weights_and_in_chans(tmp_path):
    def to_gray(tensors):
        tensors["conv1.weight"] = tensors["conv1.weight"][:, :1].copy()

    write_checkpoint(tmp_path, "resnet18", to_gray, model_args={"in_chans": 1})
    exact, x = load(tmp_path), seeded_images()[:, :1]
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    safetensors.numpy.save_file(
        {k: v.astype(ml_dtypes.bfloat16) for k, v in tensors.items()}, tmp_path / "model.safetensors"
    )
    assert exact.preprocessing.shape == (1, 64, 72)
    assert_close(load(tmp_path).logits(x), exact.logits(x), 0.03)


def test_label_names_may_be_a_dict(tmp_path):
    names = {str(index): f"name {index}" for index in reversed(range(10))}
    assert load(write_checkpoint(tmp_path, "resnet18", label_names=names)).labels[3] == "name 3"


def test_imagenet_labels_are_distinct():
    labels = list(get_imagenet_classes().values())
    assert len(set(labels)) == 1000 and labels[285] == "Egyptian cat"
