import numpy as np
import pytest

from senet_gluon import SEResidual, se_resnet
from senet_gluon.graph.execution import Executable
from senet_gluon.graph.ir import Graph, count_macs
from senet_gluon.graph.passes.inference import fold_batchnorm
from senet_gluon.graph.passes.int8 import gate_by_batchnorm
from senet_gluon.graph.passes.normalization import add_normalization
from senet_gluon.graph.passes.pipelines import INT8_EXPORT, PREDICTION, rewrite
from senet_gluon.graph.se_blocks import find_se_blocks
from senet_gluon.graph.tracing import trace
from senet_gluon.runtime import mx, nn
from tests.helpers import assert_close, create_random_tensor, create_small_network, randomize_parameters
from tests.support.equivalence import assert_predicts_as_gluon_does
from tests.support.networks import NETWORKS, build
from tests.support.random_networks import JOINS, Branches, create_sequential


def operators(graph):
    return [node.op for node in graph.sort_topologically() if node.inputs]


@pytest.mark.parametrize("name", NETWORKS)
def test_each_pass_keeps_the_outputs_and_its_input_graph(name):
    net, x = build(name)
    graph = trace(net, x.shape)
    before = graph.to_symbol().tojson()
    for passes in (*([one] for one in PREDICTION), PREDICTION):
        assert_close(Executable(rewrite(graph, passes))(x.asnumpy())[0], net(x))
        assert len(find_se_blocks(rewrite(graph, passes))) == NETWORKS[name][2]
    assert graph.to_symbol().tojson() == before


@pytest.mark.parametrize("name", NETWORKS)
def test_fused_gates_follow_each_image_in_a_row(name):
    net, x = build(name)
    run = Executable(rewrite(trace(net, x[:1].shape), [*PREDICTION, *INT8_EXPORT, gate_by_batchnorm]))
    for index in range(len(x)):
        image = x[index : index + 1] * (1 + index)
        assert_close(run(image.asnumpy())[0], net(image))


def test_a_bottleneck_is_squeezed_early_and_scaled_in_place():
    net, x = build("grouped")
    graph = rewrite(trace(net, x[:1].shape), PREDICTION)
    shapes = graph.infer_shapes()
    assert [
        (shapes[se_block.squeezed][1], shapes[se_block.features][1]) for se_block in find_se_blocks(graph)
    ] == [(8, 32)] * 2
    assert "BatchNorm" not in operators(graph)
    assert "broadcast_mul" not in operators(rewrite(graph, [*INT8_EXPORT, gate_by_batchnorm]))


@pytest.mark.parametrize("size", [(8, 8), (9, 7), (2, 1)])
@pytest.mark.parametrize(("reduction", "strided_layer_count"), [(2, 1), (None, 2)])
def test_strides_move_to_the_previous_stage(size, reduction, strided_layer_count):
    x = create_random_tensor(2, 3, *size)
    net = se_resnet((2, 1), (16, 32), 3, "small", reduction, variant="original", bottleneck=True)
    graph = trace(randomize_parameters(net, x), x.shape)
    before, after = (rewrite(graph, passes) for passes in (PREDICTION[:-1], PREDICTION))
    macs = zip(count_macs(before).values(), count_macs(after).values(), strict=True)
    assert sum(new < old for old, new in macs) == strided_layer_count  # a squeeze needs every position
    assert_close(Executable(after)(x.asnumpy())[0], net(x))
    assert_predicts_as_gluon_does(net, x.shape)


@pytest.mark.parametrize("padding", [0, 1])
def test_normalization_is_folded_only_where_that_is_exact(padding):
    x = create_random_tensor(2, 3, 6, 6)
    net = randomize_parameters(nn.Conv2D(4, 3, padding=padding), x)
    mean, std = np.array([120.0, 90, 30]), np.array([50.0, 60, 70])
    graph = add_normalization(trace(net, x.shape), mean, std)
    assert operators(graph) == ["broadcast_sub"] * padding + ["Convolution"]
    assert_close(Executable(graph)(x.asnumpy() * std[:, None, None] + mean[:, None, None])[0], net(x))


@pytest.mark.parametrize("also_read", [False, True])
def test_raw_batchnorm_defaults_and_a_convolution_with_two_readers(also_read):
    conv = mx.sym.Convolution(mx.sym.var("data"), kernel=(1, 1), num_filter=3, name="c")
    symbol = mx.sym.BatchNorm(conv, name="b")
    symbol = symbol + conv if also_read else symbol
    random = np.random.default_rng(0)
    params = {name: random.uniform(0.001, 0.01, 3).astype("f") for name in symbol.list_inputs()[2:]}
    graph = Graph.from_symbol(
        symbol, params | {"c_weight": create_random_tensor(3, 2, 1, 1).asnumpy()}, (2, 2, 4, 4)
    )
    x = create_random_tensor(2, 2, 4, 4).asnumpy()
    assert ("BatchNorm" in operators(rewrite(graph, [fold_batchnorm]))) == also_read
    assert_close(Executable(rewrite(graph, [fold_batchnorm]))(x)[0], Executable(graph)(x)[0])


def test_an_unrecognised_graph_goes_through_unchanged():
    left, right = mx.sym.split(mx.sym.var("data"), 2)
    graph = Graph.from_symbol(left.tanh() * right, {}, (1, 4, 3, 3))
    assert rewrite(graph, PREDICTION).to_symbol().tojson() == graph.to_symbol().tojson()
    x = create_random_tensor(1, 4, 3, 3).asnumpy()
    assert_close(Executable(graph)(x)[0], np.tanh(x[:, :2]) * x[:, 2:])


def test_a_declined_se_block_is_logged_with_the_reason(caplog):
    caplog.set_level("DEBUG", "senet_gluon")
    net, x = build("layer 1D")
    rewrite(trace(net, x.shape), PREDICTION)
    assert "gates_as_convolutions leaves 1.scale alone: it isn't a simple chain" in caplog.text


@pytest.mark.parametrize(
    "make",
    [
        *(lambda axis=axis: [nn.BatchNorm(axis=axis)] for axis in (1, 2, -1)),
        lambda: [Branches(nn.Conv2D(16, 3), nn.Conv2D(16, 3), JOINS[3])],
        lambda: [SEResidual(16), nn.GlobalAvgPool2D(), nn.Dense(4, flatten=False)],
        lambda: [nn.BatchNorm(), nn.Dropout(0.1), SEResidual(16, preact=True)],
    ],
)
def test_what_mxnets_fusion_gets_wrong_is_right_in_prediction_and_before_int8(make, caplog):
    x = create_random_tensor(4, 3, 9, 8)
    net = randomize_parameters(create_sequential(nn.Conv2D(16, 3), *make(), nn.Dense(3)), x)
    assert_predicts_as_gluon_does(net)
    fused = Executable(rewrite(trace(net, x.shape), PREDICTION + INT8_EXPORT))
    for batch in (x, x / 2):
        assert_close(fused(batch.asnumpy())[0], net(batch))


def test_the_guards_leave_a_plain_resnet_fully_fused():
    x = create_random_tensor(1, 3, 10, 10)
    graph = rewrite(
        trace(randomize_parameters(create_small_network(reduction=None), x), x.shape),
        PREDICTION + INT8_EXPORT,
    )
    assert not set(operators(graph)) & {"elemwise_add", "Activation", "BlockGrad"}
