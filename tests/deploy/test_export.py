import json

import numpy as np
import pytest
from PIL import Image

from senet_gluon import (
    SenetError,
    export,
    get_model,
    import_gluoncv,
    load,
    load_data,
)
from senet_gluon.graph.passes import pipelines
from senet_gluon.models.add_se import add_se
from senet_gluon.runtime import mx, nn
from tests.helpers import (
    assert_close,
    create_color_dataset,
    create_random_tensor,
    create_small_classifier,
    randomize_parameters,
    replace_sigmoid_with_softsign,
    run_python,
)
from tests.support.networks import NETWORKS, build

FORMATS = ["symbol", "onnx"]


def test_stock_mxnet_runs_the_symbol_at_any_batch_size(trained, tmp_path):
    model, pixels = load(trained), load_data().val.store[:7]
    export(trained, tmp_path / "e")
    np.save(tmp_path / "x.npy", pixels.transpose(0, 3, 1, 2))
    code = """
import json, sys, numpy
numpy.bool = bool
import mxnet as mx
x = mx.nd.array(numpy.load("x.npy"))
net = mx.gluon.SymbolBlock.imports("e/model-symbol.json", ["data"], "e/model-0000.params")
symbol, args, aux = mx.model.load_checkpoint("e/model", 0)
module = mx.mod.Module(symbol, label_names=None)
module.bind([("data", x.shape)], for_training=False)
module.set_params(args, aux)
assert "senet_gluon" not in sys.modules
outputs = [net(x), mx.nd.concat(net(x[:1]), net(x[1:]), dim=0), module.predict(x)]
print(json.dumps([y.asnumpy().tolist() for y in outputs]))
"""
    expected = model.net(mx.nd.array(model.preprocessing.normalise(pixels)))
    for logits in json.loads(run_python(code, cwd=tmp_path)):
        assert_close(logits, expected)
    assert "_sg_" not in (tmp_path / "e/model-symbol.json").read_text()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", [name for name, (_, shape, _) in NETWORKS.items() if len(shape) == 4])
def test_any_network_exports_with_an_example(name, format, tmp_path):
    net, x = build(name)
    assert_close(load(export(net, tmp_path, format=format, example=x[:1])).logits(x), net(x))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("se_resnet_small", {}),
        ("se_resnet18_blog", {}),
        ("se_resnet18", {"variant": "original"}),
        ("se_resnet50", {"variant": "preact", "depths": (1, 1, 1, 1)}),
        ("se_resnext50_32x4d", {"depths": (1, 1, 1, 1)}),
        ("senet154", {"depths": (1, 1, 1, 1)}),
        ("mobilenetv2_0.25", None),
    ],
)
def test_each_structure_goes_to_onnx(name, options, tmp_path):
    x = create_random_tensor(2, 3, 45, 38)
    if options is None:
        net = add_se(randomize_parameters(import_gluoncv().model_zoo.get_model(name), x), x)
    else:
        net = get_model(name, 5, **options)
    randomize_parameters(net, x)
    assert_close(load(export(net, tmp_path, format="onnx", example=x)).logits(x), net(x))


def test_the_onnx_file_describes_itself_and_runs_without_mxnet(tmp_path):
    import onnx

    model = create_small_classifier()
    proto = onnx.load(export(model, tmp_path / "e", format="onnx") / "model.onnx")
    onnx.checker.check_model(proto, full_check=True)
    (data,) = proto.graph.input
    assert (data.name, data.type.tensor_type.shape.dim[0].dim_param) == ("data", "batch")
    assert [opset.version for opset in proto.opset_import] == [13]
    assert {p.key: json.loads(p.value) for p in proto.metadata_props}["labels"] == model.labels
    Image.fromarray(create_color_dataset(1)[0][0]).save(tmp_path / "x.png")
    code = """
import os, sys, senet_gluon, numpy
print(senet_gluon.load("e").predict("x.png").probabilities)
senet_gluon.evaluate("e", (numpy.zeros((2, 9, 9), "uint8"), [0, 1]))
assert "mxnet" not in sys.modules and os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    assert_close(json.loads(run_python(code, cwd=tmp_path)), model.predict(tmp_path / "x.png").probabilities)


def test_an_export_is_a_model_that_exports_again(tmp_path):
    model, x = create_small_classifier(), create_random_tensor(2, 3, 16, 16)
    assert_close(load(export(model, tmp_path / "a")).net(x), model.net(x))
    export(export(tmp_path / "a", tmp_path / "b"), tmp_path / "c", format="onnx")
    assert_close(load(tmp_path / "c").logits(x), model.net(x))
    with pytest.raises(SenetError, match="only predict"):
        export(tmp_path / "c", tmp_path / "d")


def test_a_failed_export_leaves_nothing(tmp_path, monkeypatch):
    broken, x = create_small_classifier(), create_random_tensor(1, 3, 8, 8)
    broken.net.features[0].weight.data()[0] = np.nan
    with pytest.raises(SenetError, match="finite"):
        export(broken, tmp_path / "e")
    with pytest.raises(SenetError, match=r"ONNX can't express.*erfinv"):
        export(nn.HybridLambda("erfinv"), tmp_path / "e", format="onnx", example=x)
    monkeypatch.setattr(pipelines, "PREDICTION", (*pipelines.PREDICTION, replace_sigmoid_with_softsign))
    with pytest.raises(SenetError, match="differs from its source"):
        export(create_small_classifier(), tmp_path / "e")
    assert not list(tmp_path.iterdir())
