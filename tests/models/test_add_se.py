from functools import partial

import pytest

from senet_gluon import ECA, Attention, SenetError, add_se, get_model, import_gluoncv, record_gates
from senet_gluon.graph.ir import find_ancestors
from senet_gluon.graph.se_blocks import find_se_blocks
from senet_gluon.graph.tracing import GraphBlock, get_named_parameters, trace
from senet_gluon.models.heads import replace_head
from senet_gluon.models.transfer import copy_weights
from senet_gluon.runtime import gluon, mx, nn
from tests.helpers import assert_close, create_random_tensor, create_small_network, randomize_parameters
from tests.support.random_networks import create_sequential

X = create_random_tensor(2, 3, 16, 16)


def site_names(net, x=X):
    return [se_block.name for se_block in find_se_blocks(trace(net, x.shape))]


@pytest.mark.parametrize(
    ("name", "size", "gates"),
    [
        ("resnet18_v1", 64, 8),
        ("resnet50_v1d", 64, 16),
        ("resnet18_v2", 64, 8),
        ("resnext50_32x4d", 64, 16),
        ("mobilenet0.25", 64, 5),
        ("mobilenetv2_0.25", 64, 10),
        ("vgg11", 32, 5),
        ("inceptionv3", 299, 5),
        ("se_resnet18_v1", 64, 8),
    ],
)
def test_gluoncv_networks_keep_their_outputs(name, size, gates):
    x = create_random_tensor(1, 3, size, size)
    net = randomize_parameters(import_gluoncv().model_zoo.get_model(name), x)
    gated = add_se(net, x)
    assert len(site_names(gated, x)) == gates
    assert_close(gated(x), net(x))


def test_gates_sit_on_the_branches_and_never_twice(caplog):
    net = randomize_parameters(create_small_network(se_stages=[2]), X)
    gated = add_se(net, X)
    assert "features.3.0.bn2" in caplog.text
    expected = ["features.3.0.bn2.se", "features.4.0"]
    assert site_names(gated) == site_names(add_se(gated, X)) == expected
    assert site_names(add_se(net, X, after="features.4.0.bn1")) == ["features.4.0"]
    assert_close(gated(X), net(X))


def test_it_learns_from_the_first_step_and_leaves_the_source_alone():
    net = randomize_parameters(create_small_network(reduction=None), X)
    net.features[0].weight.grad_req = "null"
    before, gated = net(X), add_se(net, X, reduction=2)
    params = get_named_parameters(gated)
    trainer = gluon.Trainer(gated.collect_params(), "sgd", {"learning_rate": 1})
    with mx.autograd.record():
        loss = gated(X).square().sum()
    loss.backward()
    trainer.step(2)
    last_layers = [p for name, p in params.items() if name.endswith("se.3.weight")]
    assert len(last_layers) == 2 and all(p.grad().abs().sum() > 0 for p in last_layers)
    assert all(gates.std() > 0 for gates in record_gates(gated, X).values())
    assert params["features.0.weight"].grad_req == "null"
    assert_close(net(X), before, 0)


def test_parameters_load_into_another_copy_and_export(tmp_path):
    first, second = (
        add_se(randomize_parameters(create_small_network(reduction=None), X), X) for _ in range(2)
    )
    randomize_parameters(first, X, seed=3).save_parameters(f"{tmp_path}/p")
    second.load_parameters(f"{tmp_path}/p")
    assert_close(second(X), first(X))
    second.export(f"{tmp_path}/m")
    imported = gluon.SymbolBlock.imports(f"{tmp_path}/m-symbol.json", "data", f"{tmp_path}/m-0000.params")
    assert_close(imported(X), first(X))


def test_an_imported_symbol_and_named_places(tmp_path):
    net = randomize_parameters(create_small_network(reduction=None), X)
    assert site_names(add_se(net, X, after=["features.2", net.features[4].name])) == [
        "features.2.se",
        "features.4.0.se",
    ]
    net.hybridize()
    expected = net(X)
    net.export(f"{tmp_path}/m")
    imported = gluon.SymbolBlock.imports(f"{tmp_path}/m-symbol.json", "data", f"{tmp_path}/m-0000.params")
    for after, count in ((None, 2), (f"{net.features[0].name}_fwd", 1)):
        gated = add_se(imported, X, after=after)
        assert len(site_names(gated)) == count
        assert_close(gated(X), expected)


def test_what_it_cannot_handle_gets_a_reason():
    net = randomize_parameters(create_small_network(), X)
    for model, after, message in [
        (randomize_parameters(nn.Dense(3), X), None, "no convolution"),
        (net, "nowhere", "no block or operator 'nowhere'"),
        (net, "output", "NCHW"),
    ]:
        with pytest.raises(SenetError, match=message):
            add_se(model, X, after=after)


@pytest.mark.parametrize(
    "options", [{}, {"variant": "preact"}, {"variant": "original"}, {"bottleneck": True}]
)
@pytest.mark.parametrize("stages", [[], [2]])
def test_plain_weights_go_into_the_se_variant_unchanged(options, stages):
    source = randomize_parameters(create_small_network(se_stages=stages, **options), X)
    target = randomize_parameters(create_small_network(**options), X, seed=1)
    copy_weights(trace(source, X.shape), target)
    assert_close(target(X), source(X))
    assert replace_head(target, X.shape, 5)(X).shape == (2, 5)


def test_weights_with_the_stride_elsewhere_are_refused():
    source = randomize_parameters(create_small_network(bottleneck=True, variant="original"), X)
    with pytest.raises(SenetError, match=r"stride \(2, 2\)"):
        copy_weights(trace(source, X.shape), randomize_parameters(create_small_network(bottleneck=True), X))
    with pytest.raises(SenetError, match="don't fit"):
        copy_weights(trace(source, X.shape), randomize_parameters(get_model("resnet20"), X))


@pytest.mark.parametrize("options", [{}, {"variant": "preact"}, {"bottleneck": True}])
@pytest.mark.parametrize("placement", ["branch", "pre", "post", "identity"])
@pytest.mark.parametrize("imported", [False, True])
def test_each_placement_is_where_the_paper_has_it(placement, options, imported):
    net = randomize_parameters(create_small_network(reduction=None, **options), X)
    gated = add_se(GraphBlock(trace(net, X.shape)) if imported else net, X, placement=placement)
    assert_close(gated(X), net(X))
    graph = trace(gated, X.shape)
    sites, consumer_nodes = find_se_blocks(graph), graph.find_consumers()
    assert len(sites) == 2 == len(site_names(add_se(gated, X, placement=placement)))
    for se_block in sites:
        kinds = {consumer.op for consumer in consumer_nodes[se_block.scale]}
        if placement == "post":
            assert "elemwise_add" in {node.op for node in (se_block.features, *se_block.features.inputs)}
        elif placement == "pre":
            assert kinds <= {"Convolution", "BatchNorm"}
        else:
            assert kinds == {"elemwise_add"}
            (other,) = set(consumer_nodes[se_block.scale][0].inputs) - {se_block.scale}
            depth, other_depth = (
                sum(n.op == "Convolution" for n in find_ancestors([e])) for e in (se_block.scale, other)
            )
            assert (depth > other_depth) == (placement == "branch")


FORMS = [
    ECA,
    *(partial(Attention, excitation=kind, squeeze="max") for kind in ("hard_sigmoid", "tanh", "relu")),
]


@pytest.mark.parametrize("gate", FORMS)
def test_every_form_starts_neutral_and_learns(gate):
    net = randomize_parameters(create_small_network(reduction=None), X)
    gated, reference_net = (
        add_se(net, X, gate=gate),
        randomize_parameters(create_small_network(gate=gate), X, seed=1),
    )
    copy_weights(trace(net, X.shape), reference_net)
    assert_close(reference_net(X), net(X))
    assert_close(gated(X), net(X))
    with mx.autograd.record():
        gated(X).backward()
    assert any(p.grad().abs().sum() > 0 for name, p in get_named_parameters(gated).items() if ".se." in name)


def test_a_gate_that_cannot_start_neutral_is_refused():
    def shut(channels):
        return create_sequential(nn.GlobalAvgPool2D(), nn.Dense(channels, "tanh", use_bias=False))

    with pytest.raises(SenetError, match="can't start by leaving the map"):
        add_se(randomize_parameters(create_small_network(reduction=None), X), X, gate=shut)
