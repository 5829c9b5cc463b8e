"""The torch backend against MXNet. Each test runs on the CPU and, marked `gpu`, on a GPU."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from senet_gluon import Callback, SenetError, add_se, evaluate, export, fit, get_model, load, train
from senet_gluon.backends import selection
from senet_gluon.backends.mxnet.training import MxnetTrainingBackend
from senet_gluon.backends.protocol import TrainingBatch
from senet_gluon.backends.torch import registry, training
from senet_gluon.backends.torch.images import augment_images
from senet_gluon.backends.torch.verification import create_gradient_function, trace_for_torch, verify_lowering
from senet_gluon.data.augmentation import Augmentation, AugmentationParameters
from senet_gluon.environment.cuda import GpuInfo
from senet_gluon.graph.tracing import get_parameter_values
from senet_gluon.models.initialization import initialize_network
from senet_gluon.runtime import gluon, mx, nn
from tests.helpers import (
    COMMAND,
    assert_close,
    assert_same_weights,
    create_color_dataset,
    create_random_tensor,
    create_small_classifier,
    create_small_network,
    create_training_task,
    randomize_parameters,
    run_checked,
    run_python,
    write_image_directory,
)
from tests.support.equivalence import assert_each_close
from tests.support.random_networks import SHAPE, create_sequential, random_network

DATA, VAL = create_color_dataset(44), create_color_dataset(15, seed=1)
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=[pytest.mark.gpu, requires_gpu])])
def ctx(request, monkeypatch):
    configure = training.configure_cudnn  # TF32 would hide small errors
    monkeypatch.setattr(
        training, "configure_cudnn", lambda *flags, allow_tf32, **more: configure(*flags, **more)
    )
    return mx.Context(request.param)


def compute_probabilities(model):
    return model.objective.compute_probabilities(model.logits(model.preprocessing.normalise(VAL[0])))


def run_one_step(backend_type, net, shape, context):
    """With plain SGD at a rate of the batch size, the change of each weight is its gradient."""
    before = get_parameter_values(net)
    task = create_training_task(net, shape, contexts=[context], optimizer=mx.optimizer.SGD())
    backend = backend_type(task)
    backend.run_step(
        TrainingBatch(create_random_tensor(*shape).asnumpy(), np.eye(3)[np.arange(shape[0]) % 3], None),
        shape[0],
        0,
    )
    (outputs,) = backend.collect_step_outputs()
    backend.close()
    return {"logits": outputs.logits} | {
        name: value - before[name] for name, value in get_parameter_values(net).items()
    }


def assert_steps_agree(create_network, shape, context, tolerance):
    actual = run_one_step(training.TorchTrainingBackend, create_network(), shape, context)
    expected = run_one_step(MxnetTrainingBackend, create_network(), shape, mx.cpu())
    assert_each_close(actual, expected, tolerance)
    assert_each_close(
        *({k: v for k, v in each.items() if k == "logits" or "running" in k} for each in (actual, expected))
    )


@pytest.mark.parametrize(
    "name",
    ["se_resnet_wide", "se_resnet18_blog", "se_resnext50_32x4d", "efficientnet_b0", "mobilenetv3_small"],
)
def test_named_models_agree_in_logits_gradients_and_running_statistics(name, ctx):
    def create_network():
        net = get_model(name, 3, **({"depths": (1, 1, 1, 1)} if "resnext" in name else {}))
        initialize_network(net, [mx.cpu()], seed=0)
        net(mx.nd.zeros((1, 3, 64, 64)))
        return net

    assert_steps_agree(create_network, (4, 3, 64, 64), ctx, 5e-2)


def test_random_networks_agree(ctx):
    def create_network(seed):
        net = random_network(seed)
        net.apply(lambda block: isinstance(block, nn.Dropout) and setattr(block, "_rate", 0))
        return net

    for seed in range(50):
        assert_steps_agree(lambda seed=seed: create_network(seed), SHAPE, ctx, 5e-3)


@pytest.mark.parametrize("options", [{}, {"variant": "preact", "bottleneck": True}, {"squeeze": "max"}])
def test_the_moments_pass_keeps_outputs_and_gradients(options):
    x = create_random_tensor(*SHAPE)
    net = randomize_parameters(create_small_network(**options), x)
    graph, values = trace_for_torch(net, [SHAPE], True, "network"), get_parameter_values(net)
    trainable = [name for name in values if "running" not in name]
    actual, expected = (
        create_gradient_function(graph, values, trainable, torch.device("cpu"), uses_moments)(x.asnumpy())
        for uses_moments in (True, False)
    )
    assert_each_close(actual, expected)


def test_device_augmentation_matches_the_hosts():
    indices, images = np.arange(40)[::-1], DATA[0][:40, :, :9]
    draws = AugmentationParameters(Augmentation(flip=True, shift=2, erase=4), 40, seed=0, epoch=1)
    transforms = torch.from_numpy(draws.encode(indices, indices, 12, 9))
    actual = augment_images(torch.tensor(images), transforms, torch.zeros(3), torch.ones(3), None)
    np.testing.assert_array_equal(actual.permute(0, 2, 3, 1), draws.apply(images[indices], indices))


def compute_focal_loss(logits, labels):
    log_p = logits.log_softmax().pick(labels)
    return -((1 - log_p.exp()) ** 2) * log_p


SCHEDULER = mx.lr_scheduler.FactorScheduler(4, 0.5)
RUNS = {
    "muon": {"lr": 0.01, "shift": 1, "erase": 3, "mixup": 0.3, "flip": True, "class_weight": [1, 2, 3]},
    "fine_tune": {"fine_tune": True, "freeze": "features.[0-2]", "focus": 2},
    "sgd": {"optimizer": "sgd", "lr": 0.02, "weight_decay": 0.01, "loss": compute_focal_loss},
    "nag": {
        "optimizer": mx.optimizer.NAG(
            0.8, learning_rate=0.02, wd=0.01, clip_gradient=0.1, lr_scheduler=SCHEDULER
        )
    },
    "adam": {"optimizer": "adam", "weight_decay": 0.01, "min_crop_area": 0.5},
    "multi_label": {"lr": 0.005, "class_weight": "balanced"},
}


def run_training(name, backend, context, **options):
    data = (DATA[0], np.eye(3)[DATA[1]] + np.eye(3)[DATA[1] // 2] > 0) if name == "multi_label" else DATA
    defaults = {"epochs": 3, "batch_size": 8, "precision": "float32", "backend": backend, "ctx": context}
    return fit(create_small_network(), data, **defaults | RUNS[name] | options)


@pytest.mark.parametrize("name", RUNS)
def test_three_epochs_give_the_same_probabilities(name, ctx):
    actual, expected = run_training(name, "torch", ctx), run_training(name, "mxnet", "cpu")
    np.testing.assert_allclose(compute_probabilities(actual), compute_probabilities(expected), atol=1e-3)


class StopAtStep(Callback):
    def after_step(self, run):
        return run.step == 8


@pytest.mark.parametrize("name", ["muon", "adam", "nag"])
def test_a_checkpoint_resumes_on_either_backend(name, ctx, tmp_path):
    placements = [("torch", ctx), ("mxnet", "cpu")]
    expected = compute_probabilities(run_training(name, "mxnet", "cpu"))
    for index, (first, second) in enumerate([placements, placements[::-1]]):
        run_training(name, *first, out=tmp_path / str(index), callbacks=[StopAtStep()])
        resumed = run_training(name, *second, out=tmp_path / str(index), resume=True)
        np.testing.assert_allclose(compute_probabilities(resumed), expected, atol=1e-3)


def test_a_resume_with_dropout_is_exact(ctx, tmp_path):
    def run(**options):
        net = create_small_network()
        net.features.add(nn.Dropout(0.3))
        return fit(
            net, DATA, epochs=3, batch_size=8, backend="torch", ctx=ctx, deterministic=True, **options
        ).net

    run(out=tmp_path, callbacks=[StopAtStep()])
    assert_same_weights(run(out=tmp_path, resume=True), run())


def test_the_result_is_a_gluon_block_whose_export_needs_no_pytorch(ctx, tmp_path):
    x = create_random_tensor(1, 3, 12, 12)
    net = add_se(randomize_parameters(create_small_network(reduction=None), x), x)
    model = fit(net, DATA, val=VAL, epochs=8, batch_size=8, backend="torch", ctx=ctx)
    assert model.net is net
    export(model, tmp_path / "export")
    code = "import sys, mxnet as mx\nsys.modules['torch'] = None\n"
    code += "net = mx.gluon.SymbolBlock.imports('model-symbol.json', 'data', 'model-0000.params')\n"
    code += f"print(net(mx.nd.array({VAL[0][:3].transpose(0, 3, 1, 2).tolist()})).argmax(1).asnumpy())"
    assert run_python(code, cwd=tmp_path / "export").strip() == "[0. 1. 2.]"


def test_a_callback_can_modify_the_weights_but_has_no_trainer(ctx):
    def set_bias(run):
        run.net.output.bias.data()[:] = 7 * run.epoch
        with pytest.raises(SenetError, match="only with backend mxnet"):
            _ = run.trainer

    losses, options = [], {"epochs": 2, "backend": "torch", "ctx": ctx}
    record = [lambda run: losses.append(run.net.output.bias.data().mean().asscalar())]
    model = fit(create_small_network(), DATA, callbacks=[*record, set_bias], **options)
    assert losses == pytest.approx([0, 7], abs=0.01)
    assert model.net.output.bias.data().mean().asscalar() == 14


def test_fine_tuning_and_the_torch_runtime(ctx, tmp_path):
    data = (DATA[0], np.array(["x", "y", "z"])[DATA[1]])
    _, directory = train(
        data, model=create_small_classifier(), freeze="early", backend="torch", ctx=ctx, out=tmp_path
    )
    actual, expected = load(directory, runtime="torch", ctx=ctx), load(directory)
    assert_close(actual.embed(VAL[0]), expected.embed(VAL[0]))
    assert evaluate(actual, VAL)["confusion"] == evaluate(expected, VAL)["confusion"]
    assert [prediction.label for prediction in actual.predict(VAL[0][:3])] == ["x", "y", "z"]


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_the_compiled_step_matches_the_eager_step(ctx):
    compiled, eager = (run_training("muon", "torch", ctx, compile=compiles) for compiles in (True, False))
    np.testing.assert_allclose(compute_probabilities(compiled), compute_probabilities(eager), atol=2e-3)


@pytest.mark.fallback(1)
def test_a_capture_that_differs_falls_back_to_the_eager_step(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(training, "capture_graph", lambda function, device: lambda: 2 * function())
    actual, expected = (run_training("muon", "torch", "cpu", compile=compiles) for compiles in (True, False))
    assert_same_weights(actual.net, expected.net)


def test_an_incorrect_converter_is_refused(monkeypatch):
    monkeypatch.setitem(registry.CONVERTERS, "Activation", lambda node, context: torch.tanh)
    net = randomize_parameters(create_small_network(), create_random_tensor(*SHAPE))
    with pytest.raises(SenetError, match="differs from MXNet"):
        verify_lowering(trace_for_torch(net, [SHAPE], True, "network"), net, torch.device("cpu"), "network")


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        ("erfinv", {}, "operator erfinv"),
        ("identity", {"optimizer": "rmsprop"}, "optimizer RMSProp"),
        ("identity", {"loss": lambda logits, labels: logits.sum(1) / logits.shape[1]}, "this loss"),
        ("identity", {"loss": gluon.loss.CTCLoss(), "ctx": "cpu:0,1"}, "one device"),
        ("identity", {"backend": "mxnet", "compile": True}, "compile=True needs"),
    ],
)
def test_unsupported_parts_are_refused_by_name(layer, options, message, tmp_path):
    net = create_sequential(nn.Dense(3, "tanh"), nn.HybridLambda(layer))
    with pytest.raises(SenetError, match=message):
        fit(net, DATA, **{"backend": "torch", "ctx": "cpu"} | options)


def test_auto_selects_torch_for_a_gpu_that_mxnet_cannot_drive(monkeypatch):
    monkeypatch.setattr(selection, "list_nvidia_gpus", lambda: [GpuInfo("H100", 9.0, 580)])
    monkeypatch.setattr(selection, "_count_torch_gpus", lambda: 2)
    assert selection.select_placement("auto") == selection.Placement("torch", [mx.gpu(0)])
    assert selection.select_placement(mx.gpu(1)) == selection.Placement("torch", [mx.gpu(1)])
    assert selection.select_placement("cpu") == selection.Placement("mxnet", [mx.cpu()])


def test_cpu_training_does_not_import_pytorch():
    code = "import sys, gluoncv, senet_gluon as sg\nfrom tests.helpers import *\n"
    code += "sg.fit(create_small_network(), create_color_dataset(9), epochs=1, ctx='cpu')\n"
    assert run_python(code + "print('torch' in sys.modules)").strip() == "False"


TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node",
    2,
    "--rdzv-backend",
    "c10d",
    "--rdzv-endpoint",
    "127.0.0.1:0",
    "--local-addr",
    "127.0.0.1",
    "--no-python",
]


@pytest.mark.parametrize("launcher", [TORCHRUN, [Path(sys.executable).with_name("mpiexec"), "-n", 2]])
def test_two_gloo_ranks_match_two_mxnet_devices(launcher, tmp_path):
    # 25 images leave one for the short batch, so one rank is idle in each epoch.
    data = write_image_directory(tmp_path / "data/train", 25).parent
    write_image_directory(data / "val", 6, seed=1)
    options = {"model": "se_resnet_small", "epochs": 2, "lr": 0.01, "mixup": 0.2, "precision": "float32"}
    flags = [f"--{name}={value}" for name, value in options.items()] + ["--batch-size=8", "--device=cpu"]
    run_checked(*launcher, *COMMAND, "train", data, *flags, "--backend=torch", "--out", tmp_path / "ranks")
    expected, _ = train(data, batch_size=8, ctx="cpu:0,1", out=tmp_path / "devices", **options)
    np.testing.assert_allclose(
        compute_probabilities(load(tmp_path / "ranks")), compute_probabilities(expected), atol=2e-3
    )
