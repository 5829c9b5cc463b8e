import json
import os
import re

import numpy as np
import pytest
from PIL import Image

from senet_gluon import SenetError, SEResidual, evaluate, export, fit, load, load_data
from senet_gluon.data.sources import SAMPLE
from senet_gluon.deploy.int8 import formats, quantization
from senet_gluon.deploy.int8.calibration import ActivationObserver, correct_bias
from senet_gluon.objective import SINGLE_LABEL
from senet_gluon.runtime import mx, nn
from tests.helpers import (
    COMMAND,
    assert_close,
    create_color_dataset,
    create_random_tensor,
    run_checked,
    run_python,
)
from tests.support.random_networks import Branches, create_sequential

both_formats = pytest.mark.parametrize("format", ["symbol", "onnx"])


@both_formats
def test_int8_keeps_the_accuracy_also_without_vnni(format, trained, tmp_path, caplog):
    export(trained, tmp_path, format=format, int8=SAMPLE)
    assert "not used for calibration" in caplog.text
    file, mark = {
        "symbol": ("model-symbol.json", b"quantized_sg_mkldnn_conv"),
        "onnx": ("model.onnx", b"Dequantize"),
    }[format]
    assert mark in (tmp_path / file).read_bytes()
    expected = pytest.approx(evaluate(trained)["top1"], abs=0.01)
    assert evaluate(tmp_path)["top1"] == expected
    result = run_checked(
        *COMMAND, "evaluate", tmp_path, "--json", env=os.environ | {"DNNL_MAX_CPU_ISA": "AVX2"}
    )
    assert json.loads(result.stdout)["top1"] == expected
    model, images = load(tmp_path), load_data().val.store[:32]
    singly = [model.predict(image).probabilities[0] for image in images]
    assert_close(singly, [p.probabilities[0] for p in model.predict(images)], 0.05)


@both_formats
def test_int8_that_loses_too_much_is_refused(format, trained, tmp_path, monkeypatch):
    real = ActivationObserver.compute_limits
    monkeypatch.setattr(
        ActivationObserver,
        "compute_limits",
        lambda seen, levels: tuple(200 * end for end in real(seen, levels)),
    )
    monkeypatch.setattr(quantization, "_GROUPS", 1)  # so that no layer returns to float
    with pytest.raises(SenetError, match="more than 1 point"):
        export(trained, tmp_path / "e", format=format, int8=SAMPLE)
    assert not list(tmp_path.iterdir())


def test_the_right_answers_with_wrong_logits_are_refused(trained, tmp_path, monkeypatch):
    real = formats.Symbol.get_runner
    monkeypatch.setattr(formats.Symbol, "get_runner", lambda *given: lambda x: [1.5 * real(*given)(x)[0]])
    with pytest.raises(SenetError, match="more than 15% of the largest"):
        export(trained, tmp_path / "e", int8=SAMPLE)


def test_an_unlabelled_directory_will_do(trained, tmp_path, caplog):
    (tmp_path / "loose").mkdir()
    for index, image in enumerate(load_data().val.store[:90]):
        Image.fromarray(image[:, :, 0]).save(tmp_path / f"loose/{index}.png")
    export(trained, tmp_path / "e", format="onnx", int8=tmp_path / "loose")
    assert re.search(r"(?m)On 30 images .* estimated to lose -?[\d.]+ points\.$", caplog.text)


def test_the_estimate_matches_the_loss_on_labels_that_follow_the_probabilities():
    random = np.random.default_rng(0)
    exact = 3 * random.standard_normal((100_000, 10))
    labels, rounded = (
        (exact + random.gumbel(size=exact.shape)).argmax(axis=1),
        exact + random.normal(0, 0.5, exact.shape),
    )
    lost = 100 * ((exact.argmax(axis=1) == labels).mean() - (rounded.argmax(axis=1) == labels).mean())
    damage = quantization.QuantizationError.estimate(rounded, exact, SINGLE_LABEL)
    assert damage.estimated_loss == pytest.approx(lost, abs=0.3) and damage.changed > 4 * lost


def test_the_corrected_bias_undoes_the_mean_error_of_rounded_weights():
    x, weight, seen = (
        create_random_tensor(4, 6, 1, 1).asnumpy() + 3,
        create_random_tensor(4, 3, 1, 1, seed=1).asnumpy(),
        ActivationObserver(),
    )
    seen.update(x)
    step = abs(weight).max(axis=(1, 2, 3), keepdims=True) / 3

    def mean_output(weight, bias):
        arrays = map(mx.nd.array, (x, weight, bias))
        return mx.nd.Convolution(*arrays, kernel=(1, 1), num_filter=4, num_group=2).mean(axis=0)

    corrected = correct_bias(weight, np.zeros(4), seen, levels=3)
    assert_close(mean_output(np.round(weight / step) * step, corrected), mean_output(weight, np.zeros(4)))


def unit(*activation, groups=1):
    return create_sequential(nn.Conv2D(16, 3, padding=1, groups=groups), nn.BatchNorm(), *activation)


@both_formats
def test_the_layers_that_do_the_harm_are_the_ones_left_in_float(format, tmp_path, caplog):
    units, data = [unit(nn.Activation("relu")) for _ in range(8)], create_color_dataset(96, 8)
    model = fit(create_sequential(*units, nn.GlobalAvgPool2D(), nn.Dense(3)), data, epochs=4, ctx="cpu")
    # One loud channel, which nothing listens to, leaves the others of its map no levels.
    beta, weight = units[4][1].beta, units[5][0].weight
    beta.set_data(mx.nd.array([1000, *beta.data().asnumpy()[1:]]))
    weight.set_data(mx.nd.array(weight.data().asnumpy() * (np.arange(16) > 0)[:, None, None]))
    inputs = model.preprocessing.normalise(data[0][:33])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantization, "_GROUPS", 1)
        with pytest.raises(SenetError, match="nothing was exported"):
            export(model, tmp_path / "all", format=format, int8=data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantization, "_GROUPS", 4)
        exported = load(export(model, tmp_path / "some", format=format, int8=data))
    assert "Int8: 6 of 8" in caplog.text
    assert_close(exported.logits(inputs), model.logits(inputs), 0.06)


KINDS = {
    "gelu": lambda: unit(nn.GELU()),
    "leaky": lambda: unit(nn.LeakyReLU(0.2)),
    "tanh": lambda: unit(nn.Activation("tanh")),
    "relu6": lambda: unit(nn.HybridLambda(lambda F, x: x.clip(0, 6))),
    "grouped": lambda: unit(nn.Activation("relu"), groups=4),
    "linear sum": lambda: Branches(unit(), nn.HybridLambda(lambda F, x: x), lambda F, x, a, b: x + a),
    "pre-activation": lambda: SEResidual(16, preact=True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_logits_with_every_convolution_quantized(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(quantization, "_GROUPS", 1)  # so that no layer returns to float
    relu, make, data = nn.Activation("relu"), KINDS[kind], create_color_dataset(96, 8)
    net = create_sequential(unit(relu), make(), make(), unit(relu), nn.GlobalAvgPool2D(), nn.Dense(3))
    model = fit(net, data, epochs=4, ctx="cpu")
    inputs = model.preprocessing.normalise(data[0][:33])
    symbol, onnx = (
        export(model, tmp_path / format, format=format, int8=data) for format in ("symbol", "onnx")
    )
    for loaded in (load(symbol), load(symbol, runtime="mxnet"), load(onnx)):
        assert_close(loaded.logits(inputs), model.logits(inputs), 0.04)


@pytest.mark.parametrize("format", ["onnx", "symbol"])
def test_the_users_logging_is_left_as_it_was(format, trained, tmp_path):
    code = f"""
import logging, senet_gluon as sg
data = sg.load_data().train
sg.export({str(trained)!r}, "out", format={format!r}, int8=(data.pixels()[:900], data.labels[:900]))
print(logging.getLogger().handlers)
"""
    assert run_python(code, cwd=tmp_path).strip() == "[]"
