"""The bundled MXNet and GluonCV, used as a Gluon project uses them."""

import io
import sys

import numpy as np
import pytest
from PIL import Image

from senet_gluon.runtime import gluon, mx, nn
from tests.helpers import run_python


@pytest.mark.parametrize("modules", ["mxnet, gluoncv", "gluoncv, mxnet"])
def test_import_needs_no_senet_gluon_and_leaves_numpy_unchanged(modules):
    code = f"import sys, numpy, {modules}\n"
    code += "print(gluoncv._found_mxnet, hasattr(numpy, 'NaN'), {'senet_gluon', 'torch'} & set(sys.modules))"
    assert run_python(code).split() == ["True", str(np.__version__ < "2"), "set()"]


def test_bundle_comes_after_se_block_packages():
    index = next(index for index, path in enumerate(sys.path) if path.endswith("senet_gluon_bundled"))
    assert sys.path[index].removesuffix("/senet_gluon_bundled") in sys.path[:index]


def test_recordio_and_image_iterator(tmp_path):
    pixels, encoded = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype="uint8"), io.BytesIO()
    Image.fromarray(pixels).save(encoded, "png")
    writer = mx.recordio.MXRecordIO(f"{tmp_path}/data.rec", "w")
    writer.write(mx.recordio.pack(mx.recordio.IRHeader(0, [3, 4], 0, 0), encoded.getvalue()))
    writer.close()
    batch = next(mx.image.ImageIter(1, (3, 8, 8), 2, path_imgrec=f"{tmp_path}/data.rec"))
    np.testing.assert_array_equal(batch.data[0].asnumpy()[0], pixels.transpose(2, 0, 1))
    assert batch.label[0].asnumpy().tolist() == [[3, 4]]


def test_removed_numpy_names_keep_their_behavior():
    x = mx.np.array([[3, 1], [2, 4]])
    assert mx.np.msort(x).tolist() == [[2, 1], [3, 4]]
    assert mx.np.in1d(x, mx.np.array([1, 2])).tolist() == [False, True, True, False]
    assert mx.np.trapz(x).tolist() == [2, 3]
    assert mx.np.alltrue(x)
    assert x[x > 2].tolist() == [3, 4]
    assert (mx.np.PINF, mx.np.NINF, str(mx.np.NZERO), str(mx.np.NaN)) == (np.inf, -np.inf, "-0.0", "nan")
    assert mx.np.pad(x, ((1, 0), (0, 0)), mode="constant").shape == (3, 2)


def test_entropy_calibration_works_without_importing_scipy_stats():
    code = "import sys, numpy as np, mxnet as mx\n"
    code += (
        "histogram = (*np.histogram(np.random.default_rng(0).normal(size=9999), 8001, (-9, 9)), -9, 9, 9)\n"
    )
    code += (
        "print(mx.contrib.quantization._get_optimal_thresholds({'x': histogram}, 'int8')['x'][1].item())\n"
    )
    threshold, is_imported = run_python(code + "print('scipy.stats' in sys.modules)").split()
    assert 2 < float(threshold) < 5
    assert is_imported == "False"


def test_numpy_scalars_are_valid_operator_attributes():
    shape = tuple(np.array([2, 3]))
    assert mx.nd.zeros(shape).shape == mx.sym.ones(shape).eval()[0].shape == (2, 3)


@pytest.mark.parametrize(
    "name", ["acc", "f1", "mcc", "mae", "mse", "rmse", "ce", "nll_loss", "pearsonr", "pcc"]
)
def test_metrics_are_finite(name):
    labels, probabilities = mx.nd.array([0, 1, 1]), mx.nd.array([[0.8, 0.2], [0.3, 0.7], [0.6, 0.4]])
    metric = mx.metric.create(name)
    metric.update([labels], [probabilities[:, 1] if name in "mae rmse pearsonr" else probabilities])
    assert 0 < metric.get()[1] < 1


def create_separable_data():
    x = np.random.default_rng(0).standard_normal((64, 2), np.float32)
    return x, (x[:, 0] > 0).astype("float32")


def test_module_trains():
    iterator = mx.io.NDArrayIter(*create_separable_data(), batch_size=16)
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2)
    module = mx.mod.Module(mx.sym.SoftmaxOutput(scores, name="softmax"))
    module.fit(iterator, num_epoch=5, optimizer_params={"learning_rate": 1})
    assert module.score(iterator, "acc")[0][1] > 0.9


def test_estimator_trains_on_a_loader_with_workers_and_a_lambda():
    from mxnet.gluon.contrib import estimator

    dataset = gluon.data.ArrayDataset(*create_separable_data()).transform_first(lambda x: 2 * x)
    net = nn.Dense(2)
    net.initialize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1})
    model = estimator.Estimator(net, gluon.loss.SoftmaxCrossEntropyLoss(), trainer=trainer, context=mx.cpu())
    stopping = estimator.EarlyStoppingHandler(model.train_metrics[0], patience=5)
    model.fit(gluon.data.DataLoader(dataset, 16, num_workers=1), epochs=4, event_handlers=[stopping])
    assert model.train_metrics[0].get()[1] > 0.9


@pytest.mark.parametrize(
    ("name", "options", "output_count"),
    [("hrnet_w18_small_v1_c", {}, 1), ("faster_rcnn_fpn_resnet50_v1b_coco", {"pretrained_base": False}, 3)],
)
def test_model_zoo_networks_that_used_removed_names(name, options, output_count):
    import gluoncv

    net = gluoncv.model_zoo.get_model(name, **options)
    assert len(mx.sym.Group([*net(mx.sym.var("data"))])) == output_count


def test_the_chi_square_check_imports_scipy_stats_on_demand():
    p_value, _, _ = mx.test_utils.chi_square_check(
        lambda count: np.arange(count) % 2, [0, 1], [0.5, 0.5], 100
    )
    assert p_value == 1
