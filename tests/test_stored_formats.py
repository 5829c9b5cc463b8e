"""Dataclasses are the file schemas, so renaming a field would change a format. This pins their keys."""

import json
import shutil

import numpy as np
import pytest
import safetensors

import senet_gluon as sg
from senet_gluon.runtime import mx
from tests.helpers import FIXTURES, assert_close, create_color_dataset, create_small_network

RELEASE = FIXTURES / "release_0_2"
LOGITS = json.loads((RELEASE / "logits.json").read_text())
DATA, VAL = create_color_dataset(48), create_color_dataset(12, seed=1)
OPTIONS = {"val": VAL, "epochs": 3, "batch_size": 8, "ctx": "cpu", "precision": "float32"}


def read_keys(path):
    document = json.loads(path.read_text())
    nest_outputs = {key: value for key, value in document.items() if isinstance(value, dict)}
    return {*document, *(f"{key}.{inner}" for key, value in nest_outputs.items() for inner in value)}


def read_checkpoint_keys(directory):
    with safetensors.safe_open(max(directory.glob("checkpoints/*")), "numpy") as file:
        return {*file.keys(), *file.metadata(), *json.loads(file.metadata()["progress"])}


def assert_logits_match(model, name, tolerance):
    assert_close(model.logits(model.preprocessing.normalise(VAL[0][:4])), LOGITS[name], tolerance)


def test_a_new_run_has_every_key_of_release_0_2(tmp_path):
    sg.fit(create_small_network(), DATA, out=tmp_path, focus=2, **OPTIONS)
    assert read_keys(tmp_path / "model.json") >= read_keys(RELEASE / "run/model.json")
    assert read_keys(tmp_path / "run.json") >= read_keys(RELEASE / "stopped_muon/run.json")
    assert read_checkpoint_keys(tmp_path) == read_checkpoint_keys(RELEASE / "stopped_muon")


def test_report_keys(tmp_path):
    sg.report_gates(RELEASE / "run", VAL, tmp_path / "gates")
    gates = json.loads((tmp_path / "gates/gates.json").read_text())
    assert " ".join(gates) == "format_version top1 count labels sites"
    assert " ".join(gates["sites"][0]) == (
        "name channels class_dependence frozen_top1 flags constant_channels saturated_channels"
    )
    sg.compare(DATA, out=tmp_path / "comparison", seeds=1, epochs=1, model="se_resnet_small")
    comparison = json.loads((tmp_path / "comparison/comparison.json").read_text())
    assert " ".join(comparison) == "format_version count variants"
    assert " ".join(comparison["variants"][0]) == "name accuracies parameters seconds difference margin"


@pytest.mark.parametrize("name", ["run", "symbol", "onnx"])
def test_models_of_release_0_2_open(name):
    assert_logits_match(sg.load(RELEASE / name), "logits", 1e-4)


@pytest.mark.parametrize("name", ["stopped_muon", "stopped_adam", "stopped_instance", "stopped_train"])
def test_stopped_runs_of_release_0_2_resume_to_the_same_model(name, tmp_path):
    options = OPTIONS | {"out": shutil.copytree(RELEASE / name, tmp_path / "run"), "resume": True}
    if name == "stopped_train":
        model, _ = sg.train(DATA, model=sg.load(RELEASE / "run"), size=12, **options)
    else:
        sgd = mx.optimizer.SGD(learning_rate=0.05, momentum=0.8)
        repeated = {"stopped_instance": {"optimizer": sgd}}.get(name, {})
        model = sg.fit(create_small_network(), DATA, **options, **repeated)
    assert np.isfinite(model.history[-1]["train_loss"])
    assert_logits_match(model, name, 2e-2)


@pytest.mark.parametrize("name", ["run", "symbol", "onnx"])
def test_models_of_release_0_3_open_with_their_detector(name):
    directory = FIXTURES / "release_0_3"
    model, expected = sg.load(directory / name), json.loads((directory / "outputs.json").read_text())
    assert_close(model.logits(model.preprocessing.normalise(VAL[0][:4])), expected["logits"], 1e-4)
    assert_close([each.ood_score for each in model.predict(VAL[0][:4])], expected["ood_scores"], 1e-2)


def test_a_stopped_run_of_release_0_3_resumes_to_the_same_model(tmp_path):
    directory = FIXTURES / "release_0_3"
    out = shutil.copytree(directory / "stopped", tmp_path / "run")
    model = sg.fit(create_small_network(), DATA, val=VAL, ctx="cpu", out=out, resume=True)
    expected = json.loads((directory / "outputs.json").read_text())["logits"]
    assert_close(model.logits(model.preprocessing.normalise(VAL[0][:4])), expected, 2e-2)
