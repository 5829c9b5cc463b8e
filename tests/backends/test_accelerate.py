import pytest

from senet_gluon import SenetError, accelerate
from senet_gluon.graph.passes.pipelines import CPU_TRAINING, rewrite
from senet_gluon.graph.se_blocks import find_se_blocks
from senet_gluon.graph.tracing import trace
from senet_gluon.runtime import gluon, mx, nn
from tests.helpers import (
    assert_close,
    assert_same_weights,
    create_random_tensor,
    create_small_network,
    randomize_parameters,
)
from tests.support.equivalence import assert_each_close, assert_random_network_agrees, outputs_and_gradients
from tests.support.networks import NETWORKS, build
from tests.support.random_networks import GatedByItsInput, create_sequential


@pytest.mark.parametrize("name", NETWORKS)
def test_same_outputs_gradients_and_statistics(name):
    (net, x), (reference_net, _) = build(name), build(name)
    assert len(find_se_blocks(trace(net, x.shape))) == NETWORKS[name][2]
    fast = accelerate(reference_net, x)
    for batch in (x, x[:-1], create_random_tensor(*x.shape, seed=1)):
        assert_each_close(outputs_and_gradients(fast, batch), outputs_and_gradients(net, batch), 2e-4)
    assert_same_weights(reference_net, net, 1e-5)
    assert_close(fast(x), net(x))
    assert not fast.fell_back


def test_the_layer_leaves_a_shared_map_alone_when_hybridized():
    net, x = build("layer beside a max pool")
    expected = outputs_and_gradients(net, x)
    net.hybridize(static_alloc=True, static_shape=True)
    assert_each_close(outputs_and_gradients(net, x), expected, 1e-4)


@pytest.mark.parametrize("seed", range(25))
def test_random_networks_match_double_precision_without_the_fallback(seed, caplog):
    assert_random_network_agrees(seed)


def assert_gradients_are_right(net, x, train_mode=True):
    fast = accelerate(randomize_parameters(net, x), x)
    actual = outputs_and_gradients(fast, x, train_mode)
    assert not fast.fell_back
    net.cast("float64")
    assert_each_close(actual, outputs_and_gradients(net, x.astype("float64"), train_mode))


@pytest.mark.parametrize("width", [12, 16, 24])
def test_gates_from_another_map(width):
    block = GatedByItsInput(width, create_sequential(nn.Conv2D(width, 3, padding=1), nn.BatchNorm()))
    assert_gradients_are_right(
        create_sequential(nn.Conv2D(width, 3), block, nn.Conv2D(4, 3)), create_random_tensor(8, 3, 8, 8)
    )


@pytest.mark.parametrize("gradients", [1, 8])
def test_prelu(gradients):
    net = create_sequential(nn.Conv2D(8, 3), nn.PReLU(in_channels=gradients), nn.Dense(4), nn.PReLU())
    assert_gradients_are_right(net, create_random_tensor(8, 3, 8, 8))


def test_saliency_through_a_max_pool():
    net = create_sequential(
        nn.Conv2D(16, 3), nn.BatchNorm(), nn.MaxPool2D(3, 2), nn.Dropout(0.5), create_small_network()
    )
    assert_gradients_are_right(net, create_random_tensor(2, 3, 16, 16), train_mode=False)


def test_other_image_sizes_and_two_passes_before_backward():
    net, x = build("ours")
    fast, other = accelerate(net, x), create_random_tensor(3, 3, 17, 9)
    gradients = []
    for block in (net, fast):
        with mx.autograd.record():
            loss = block(x).square().sum() + block(other).square().sum() + block(2 * other).sum()
        loss.backward()
        gradients.append(net.features[0].weight.grad().asnumpy())
    assert_close(gradients[1], gradients[0])


@pytest.mark.parametrize("name", ["ours", "gluoncv", "pooling", "add_se", "layer 2D"])
def test_the_slow_operators_are_gone(name):
    net, x = build(name)
    operators = {node.op for node in rewrite(trace(net, x.shape), CPU_TRAINING).sort_topologically()}
    assert not operators & {"broadcast_mul", "Pooling", "relu", "broadcast_add"}


def test_shares_parameters_files_and_exports(tmp_path):
    net, x = build("ours")
    fast = accelerate(net, x)
    assert set(fast.collect_params().values()) == set(net.collect_params().values())
    fast.save_parameters(f"{tmp_path}/p")
    new_points = create_small_network()
    new_points.load_parameters(f"{tmp_path}/p")
    assert_same_weights(new_points, net)
    fast.hybridize()
    fast.export(f"{tmp_path}/m")
    reloaded = gluon.SymbolBlock.imports(f"{tmp_path}/m-symbol.json", "data", f"{tmp_path}/m-0000.params")
    assert_close(reloaded(x[:3]), net(x[:3]))
    again = outputs_and_gradients(accelerate(reloaded, x), x)
    assert_close(again["input"], outputs_and_gradients(net, x)["input"])


def test_says_why_it_cannot():
    class Imperative(nn.Block):
        def forward(self, x):
            return x / x.shape[0]

    with pytest.raises(SenetError, match="can't be hybridized"):
        accelerate(Imperative(), create_random_tensor(1, 3))
    with pytest.raises(SenetError, match="initialize"):
        accelerate(create_small_network(), create_random_tensor(1, 3, 8, 8))


def test_frozen_filters_get_a_bias_of_zeros_and_the_same_gradients():
    net = create_sequential(
        *(nn.Conv2D(8, 5, padding=2, groups=groups, use_bias=False) for groups in (1, 8, 1))
    )
    x = create_random_tensor(2, 3, 6, 6)
    randomize_parameters(net, x)[1].weight.grad_req = "null"
    layers = [
        node
        for node in rewrite(trace(net, x.shape), CPU_TRAINING).sort_topologically()
        if node.op == "Convolution"
    ]
    assert [len(layer.inputs) for layer in layers] == [2, 3, 2]
    gradients, fast = [], accelerate(net, mx.nd.array(x))
    for block in (fast, net):
        with mx.autograd.record():
            y = block(mx.nd.array(x))
        y.backward()
        gradients.append(net[0].weight.grad().asnumpy())
    assert not fast.fell_back
    assert_close(*gradients)
