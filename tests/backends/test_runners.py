import json
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from senet_gluon import SenetError, evaluate, export, fit, load
from senet_gluon.backends import runners
from senet_gluon.runtime import gluon, mx, nn
from tests.helpers import (
    COMMAND,
    assert_close,
    create_color_dataset,
    create_random_tensor,
    create_small_classifier,
    create_small_network,
    randomize_parameters,
    run_checked,
    run_python,
)
from tests.support.equivalence import wrap_classifier
from tests.support.random_networks import create_sequential

CHOICES = [
    {},
    *({"runtime": name} for name in ("mxnet", "onnxruntime", "openvino")),
    {"precision": "bfloat16"},
]


@pytest.mark.parametrize("options", CHOICES, ids=str)
def test_each_runtime_gives_the_networks_logits(options, tmp_path, caplog):
    model, x = create_small_classifier(), create_random_tensor(37, 3, 16, 16)
    model.save(tmp_path / "run")
    directories = [tmp_path / "run", export(model, tmp_path / "symbol")]
    if options.get("runtime") != "mxnet":
        directories.append(export(model, tmp_path / "onnx", format="onnx"))
    for directory in directories:
        loaded = load(directory, **options)
        for batch in (x, x[:1]):
            assert_close(loaded.logits(batch), model.net(batch), 0.05 if "precision" in options else 1e-4)


def test_a_graph_that_does_not_convert_runs_on_mxnet_unless_another_runtime_was_asked_for(tmp_path):
    x = create_random_tensor(2, 3, 8, 8)
    net = randomize_parameters(
        create_sequential(nn.Dense(3, "tanh"), nn.HybridLambda(lambda F, x: F.erfinv(x / 2))), x
    )
    wrap_classifier(net, x.shape).save(tmp_path)
    assert_close(load(tmp_path).logits(x), net(x))
    with pytest.raises(SenetError, match=r"erfinv.*mxnet"):
        load(tmp_path, runtime="onnxruntime").logits(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runtime": "tvm"}, "Unknown runtime"),
        ({"runtime": "mxnet", "precision": "bfloat16"}, "use openvino"),
    ],
)
def test_impossible_choices_are_named(options, message, trained):
    with pytest.raises(SenetError, match=message):
        load(trained, **options)


def test_the_commands_take_a_runtime(trained, tmp_path):
    options = ["--runtime", "openvino", "--precision", "bfloat16", "--device", "cpu"]
    scores = json.loads(run_checked(*COMMAND, "evaluate", trained, "--json", *options).stdout)
    assert scores["top1"] == pytest.approx(evaluate(trained)["top1"], abs=0.01)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_no_telemetry(runtime, tmp_path):
    """Both keep an identifier in the home directory before they send anything."""
    export(create_small_classifier(), tmp_path / "e", format="onnx")
    (tmp_path / "home").mkdir()
    code = f"""
import os, sys, numpy, senet_gluon
seen = []
def audit(event, details):
    if event in ("socket.connect", "socket.getaddrinfo", "os.fork"):
        raise SystemExit(event)
    if event == "import" and details[0] == "onnxruntime":
        seen.append(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(audit)
senet_gluon.load("e", runtime="{runtime}").predict(numpy.zeros((9, 9), "uint8"))
assert seen[0] == "1" and not any(name.startswith("openvino_telemetry") for name in sys.modules)
"""
    excluded = ("ORT_", "XDG_", "CI")  # telemetry turns itself off in CI, which would prove nothing
    env = {key: value for key, value in os.environ.items() if not key.startswith(excluded)}
    run_python(code, cwd=tmp_path, env=env | {"HOME": str(tmp_path / "home")})
    assert not list((tmp_path / "home").iterdir())


@pytest.mark.parametrize("runtime", ["auto", "mxnet", "openvino"])
def test_memory_stays_flat_over_calls_sizes_and_threads(runtime, trained):
    model, images = load(trained, runtime=runtime), create_color_dataset(40, 28)[0]

    def megabytes_after(rounds):
        for _ in range(rounds):
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda count: model.predict(images[:count]), (1, 2, 5, 9, 33)))
        return psutil.Process().memory_info().rss / 2**20

    warm = megabytes_after(10)
    assert megabytes_after(30) < warm + 30


def test_new_layers_settings_and_single_weights_show_in_logits_and_save(tmp_path):
    x = create_random_tensor(2, 3, 8, 8)
    model = wrap_classifier(
        randomize_parameters(create_sequential(nn.Conv2D(8, 3), nn.LeakyReLU(0.1), nn.Dense(3)), x), x.shape
    )

    def append():
        model.net.add(randomize_parameters(nn.Dense(3), create_random_tensor(1, 3)))

    def change_weight():
        model.net[2].weight.data()[0, 0] = 3

    for number, change in enumerate([append, change_weight, lambda: setattr(model.net[1], "_alpha", 0.7)]):
        before = model.logits(x)
        change()
        assert abs(model.logits(x) - before).max() > 1e-3
        assert_close(model.logits(x), model.net(x))
        model.save(tmp_path / str(number))
        assert_close(load(tmp_path / str(number)).logits(x), model.net(x))


def test_a_network_that_ends_in_a_softmax_trains_on_its_logits_and_keeps_its_probabilities(tmp_path):
    data, options = create_color_dataset(48), {"epochs": 3, "batch_size": 8, "ctx": "cpu"}
    model = fit(create_sequential(create_small_network(), nn.HybridLambda("softmax")), data, **options)
    bare = fit(create_sequential(create_small_network()), data, **options)
    assert model.history[0]["train_loss"] == pytest.approx(bare.history[0]["train_loss"], rel=1e-3)
    own = model.net(mx.nd.array(model.preprocessing.normalise(data[0][:1]))).max().asscalar()
    for each in (model, load(export(model, tmp_path, format="onnx"))):
        assert each.predict(data[0][0]).probabilities[0] == pytest.approx(own, rel=1e-4)


@pytest.mark.parametrize("inputs", [["data"], ["data", "softmax_label"]])
def test_a_modules_symbol_with_its_loss_layer(inputs, tmp_path):
    maps = mx.sym.Convolution(mx.sym.var("data"), num_filter=4, kernel=(3, 3), name="conv")
    symbol = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(maps, num_hidden=3, name="fc"), name="softmax")
    module, x = mx.mod.Module(symbol), create_random_tensor(2, 3, 12, 12)
    module.bind([("data", x.shape)], [("softmax_label", (2,))])
    module.init_params(mx.init.Xavier())
    module.save_params(f"{tmp_path}/p")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        net = gluon.SymbolBlock(symbol, [mx.sym.var(name) for name in inputs])
    net.collect_params().load(f"{tmp_path}/p", allow_missing=True)
    exported = load(export(net, tmp_path / "e", example=x, format="onnx"))
    assert_close(np.exp(exported.logits(x)), module.predict(x))
    assert (
        evaluate(
            fit(net, create_color_dataset(48), epochs=5, lr=0.01, ctx="cpu"), create_color_dataset(30, seed=1)
        )["top1"]
        > 0.9
    )


def test_openvino_replaces_a_missing_onnx_runtime(tmp_path, monkeypatch):
    monkeypatch.setattr(runners, "has_onnx_runtime", lambda: False)
    model, x = create_small_classifier(), create_random_tensor(3, 3, 16, 16)
    for loaded in (model, load(export(model, tmp_path / "onnx", format="onnx"))):
        assert_close(loaded.logits(x), model.net(x))
    with pytest.raises(SenetError, match=r"Python 3\.14"):
        load(tmp_path / "onnx", runtime="onnxruntime")
    with pytest.raises(SenetError, match=r"Python 3\.14"):
        export(model, tmp_path / "int8", format="onnx", int8=create_color_dataset(48, 16))
