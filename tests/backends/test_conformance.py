"""The ONNX and PyTorch converters against MXNet's own operators. For PyTorch, gradients too."""

import onnx
import pytest
import torch

from senet_gluon import import_gluoncv
from senet_gluon.backends.onnx import NotConvertibleError, to_onnx
from senet_gluon.backends.runners import create_onnx_runtime_runner
from senet_gluon.backends.torch.inference import TorchRunner
from senet_gluon.backends.torch.verification import trace_for_torch, verify_lowering
from senet_gluon.graph.execution import Executable
from senet_gluon.graph.tracing import trace
from senet_gluon.runtime import mx, nn
from tests.helpers import assert_close, create_random_tensor, randomize_parameters

UNARY = [
    "relu",
    "sigmoid",
    "tanh",
    "softsign",
    "exp",
    "abs",
    "erf",
    "sin",
    "cos",
    "floor",
    "ceil",
    "sign",
    "arctan",
    "negative",
    "square",
]
EXPRESSIONS = [
    *(f"F.{name}(x)" for name in UNARY),
    *(f"F.{name}(x.abs() + 1)" for name in ("log", "log2", "log10", "sqrt", "rsqrt", "reciprocal")),
    *(f"F.LeakyReLU(x, act_type='{kind}', slope=0.3)" for kind in ("leaky", "elu", "selu", "gelu")),
    "F.LeakyReLU(x, act_type='rrelu')[0]",
    *(f"F.L2Normalization(x, mode='{mode}')" for mode in ("instance", "channel", "spatial")),
    *(f"F.{name}(x, axis=(1, 3))" for name in ("sum", "mean", "max", "min", "prod", "norm")),
    *(
        f"F.Pooling(x, kernel=(3, 3), stride=(2, 2), pad=({pad}, 1), pool_type='{kind}', "
        f"pooling_convention='{end}', count_include_pad={counted})"
        for kind, counted in (("max", True), ("avg", True), ("avg", False), ("sum", True))
        for end in ("valid", "full")
        for pad in (0, 1)
    ),
    "F.Pooling(x, kernel=(2, 2), pool_type='lp', p_value=2)",
    "F.Pooling(x, global_pool=True, pool_type='sum') + F.Pooling(x, global_pool=True)",
    "F.Activation(x, 'softrelu') + F.hard_sigmoid(x, 1 / 6, 0.5) + x.clip(-0.2, 0.4)",
    "(1 - x) * 2 / (3 + x.abs()) + 2 / (2 + x * x) + 2 ** x + x ** 2 - F.maximum(x, 0.1) + F.minimum(x, -x)",
    "(x > 0) + (x <= x * x) + F.where(x < 0.2, x, -x) + F.add_n(x, x, F.ones_like(x)) + F.zeros_like(x)",
    "F.broadcast_add(x, F.arange(6).reshape((1, 1, 1, 6)))",
    "x.astype('int32').astype('float32') + x.argmax(1, keepdims=True).broadcast_like(x)",
    "x.softmax(axis=1) + x.log_softmax(temperature=2) + F.SoftmaxActivation(x, 'channel')",
    "x.mean(1, exclude=True) * x.sum((0, 2, 3))",
    "x.reshape((0, -4, 2, -1, -2)).swapaxes(1, 2).reshape((0, -3, -2)).transpose((0, 2, 3, 1))",
    "x.reshape((-3, -2)).expand_dims(1).squeeze(1).reshape_like(x).flatten()",
    "x.mean(2, keepdims=True).broadcast_axes(2, 3)",
    "F.stack(*x.split(4, squeeze_axis=True), axis=2)",
    "F.concat(x, x.slice_axis(2, -3, None), dim=2)",
    "x.slice((None, 1, -1), (None, 3, None), (None, 1, -2))",
    "F.slice_like(x, x.mean(3, keepdims=True), axes=(3,))",
    *(f"x.pad('{mode}', (0, 0, 0, 0, 1, 2, 0, 1), 0.5)" for mode in ("constant", "edge", "reflect")),
    "x.tile((1, 2, 1, 1)).repeat(2, 2).flip(3).space_to_depth(2).depth_to_space(2)",
    "F.contrib.AdaptiveAvgPooling2D(x, output_size=(3, 4))",
    "F.contrib.BilinearResize2D(x, height=9, width=4)",
    "F.contrib.BilinearResize2D(x, height=9, width=11, align_corners=False)",
    "F.UpSampling(x, scale=2, sample_type='nearest')",
    "F.LRN(x, nsize=3, alpha=0.5)",
    "F.batch_dot(x.reshape((0, 0, -1)), x.reshape((0, 0, -1)), transpose_b=True)",
]
LAYERS = [
    lambda: nn.Conv2D(6, (3, 2), (2, 1), (1, 0), 2, groups=2),
    lambda: nn.Conv2DTranspose(6, 3, 2, 1, 1, groups=2, in_channels=4),
    lambda: nn.Dense(5),
    lambda: nn.Dense(5, flatten=False, use_bias=False),
    lambda: nn.BatchNorm(axis=2),
    lambda: nn.BatchNorm(scale=False),
    lambda: nn.InstanceNorm(scale=True),
    lambda: nn.GroupNorm(2),
    lambda: nn.LayerNorm(1),
    lambda: nn.PReLU(in_channels=4),
]


def assert_converts(net, shape=(4, 7, 6), batches=(1, 3), has_reference_gradient=True):
    model = to_onnx(trace(net, (1, *shape)))
    onnx.checker.check_model(model)
    run = create_onnx_runtime_runner(model)
    for batch in batches:
        x = create_random_tensor(batch, *shape)
        outputs = net(x)
        assert_close(run(x.asnumpy())[0], outputs if isinstance(outputs, mx.nd.NDArray) else outputs[0])
    graph = trace(net, x.shape)
    expected = Executable(graph, interpreted=True)(x.asnumpy())[0]
    assert_close(TorchRunner(graph, mx.cpu(), uses_bfloat16=False)(x.asnumpy())[0], expected)
    if has_reference_gradient:
        verify_lowering(trace_for_torch(net, [x.shape], True, "network"), net, torch.device("cpu"), "network")


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_operators(expression):
    # MXNet's gradient is incorrect for an average that counts the padding and overhangs it.
    is_incorrect = "pool_type='avg', pooling_convention='full', count_include_pad=True" in expression
    is_incorrect |= "int32" in expression  # MXNet passes a rounded gradient through the cast
    assert_converts(
        nn.HybridLambda(eval(f"lambda F, x: {expression}")), has_reference_gradient=not is_incorrect
    )


@pytest.mark.parametrize("make", LAYERS)
def test_layers(make):
    assert_converts(randomize_parameters(make(), create_random_tensor(2, 4, 7, 6)))


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("resnest14", 64),
        ("shufflenet_v2", 224),
        ("mobilenetv3_small", 64),
        ("squeezenet1.1", 224),
        ("cifar_residualattentionnet56", 32),
        ("hrnet_w18_small_v1_c", 64),
    ],
)
def test_gluoncv_families_with_operators_of_their_own(name, size):
    net = randomize_parameters(
        import_gluoncv().model_zoo.get_model(name), create_random_tensor(2, 3, size, size)
    )
    assert_converts(net, (3, size, size), batches=(2,))


@pytest.mark.parametrize(
    "expression", ["F.erfinv(x)", "x.reshape((1, 168))", "x.flip(0)", "F.Dropout(x, mode='always')"]
)
def test_what_it_cannot_express_is_refused(expression):
    with pytest.raises(NotConvertibleError):
        to_onnx(trace(nn.HybridLambda(eval(f"lambda F, x: {expression}")), (1, 4, 7, 6)))
