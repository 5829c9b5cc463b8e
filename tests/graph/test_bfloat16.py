"""Where the processor has no bfloat16, rounding in float32 stands in for it."""

import json

import numpy as np
import pytest

from senet_gluon import accelerate, fit, get_model, se_resnet
from senet_gluon.backends.mxnet import accelerate as acceleration
from senet_gluon.environment.cpu_features import can_run_bfloat16
from senet_gluon.graph.ir import op
from senet_gluon.graph.passes import pipelines
from senet_gluon.graph.passes.bfloat16 import should_use_bfloat16
from senet_gluon.graph.tracing import trace_structure
from senet_gluon.models.initialization import initialize_network
from senet_gluon.runtime import mx
from senet_gluon.training import recipe_selection
from tests.helpers import (
    assert_same_weights,
    create_color_dataset,
    create_random_tensor,
    create_small_network,
    replace_sigmoid_with_softsign,
)
from tests.support.equivalence import outputs_and_gradients


def types_of(graph):
    nodes = graph.sort_topologically()
    _, types, _ = type(graph)(nodes, graph.input_shape).to_symbol().infer_type_partial(data="float32")
    return {
        node: "bfloat16" if np.dtype(kind).names else np.dtype(kind).name for node, kind in zip(nodes, types)
    }


def round_in_float32(graph):
    """Veltkamp's split keeps 8 bits of each value that would be in bfloat16, and of its gradient."""
    for node, kind in types_of(graph).items():
        if node.op == "amp_cast":
            node.replace_with(op("_mul_scalar", "", *node.inputs, scalar=1))
        if kind == "bfloat16":
            exact = node.clone()
            large = op("_mul_scalar", "large", exact, scalar=2**16 + 1)
            node.replace_with(op("elemwise_sub", "", large, op("elemwise_sub", "rest", large, exact)))


@pytest.fixture
def bfloat16(monkeypatch):
    if not can_run_bfloat16():
        monkeypatch.setattr(pipelines, "BFLOAT16", (*pipelines.BFLOAT16, round_in_float32))
        monkeypatch.setattr(acceleration, "can_run_bfloat16", lambda: True)
    monkeypatch.setattr(recipe_selection, "has_native_bfloat16", lambda: True)


def test_convolutions_are_cast_to_bfloat16_but_not_weights_the_stem_gates_or_logits():
    unoptimized = trace_structure(get_model("se_resnet18"), (2, 3, 64, 64))
    graph = pipelines.rewrite(unoptimized, pipelines.CPU_TRAINING + pipelines.BFLOAT16)
    types = types_of(graph)
    bfloat16_nodes = {
        node.name for node, kind in types.items() if kind == "bfloat16" and node.op != "amp_cast"
    }
    assert {
        "features.5.0.conv1.convolution",
        "features.5.0.bn1.batchnorm",
        "features.5.0.activation",
    } <= bfloat16_nodes
    assert not [
        name
        for name in bfloat16_nodes
        if name.startswith(("features.0", "output")) or "weight" in name or "scaled" in name
    ]
    assert {kind for node, kind in types.items() if node.op == "null"} == {"float32"}


def test_which_networks_gain():
    nets = (
        get_model("se_resnet_small"),
        get_model("se_resnet50"),
        get_model("se_resnet20", widths=(13, 27, 50)),
    )
    assert [should_use_bfloat16(trace_structure(net, (1, 3, 32, 32))) for net in nets] == [True, True, False]


@pytest.mark.parametrize(("name", "size"), [("se_resnet20", 16), ("se_resnet50", 64)])
def test_the_check_allows_for_rounding(name, size, bfloat16, caplog):
    net, x = get_model(name, 10), create_random_tensor(8, 3, size, size)
    initialize_network(net, [mx.cpu()], seed=0)
    rounded = outputs_and_gradients(accelerate(net, x, precision="bfloat16"), x)["output"]
    exact = outputs_and_gradients(net, x)["output"]
    assert 1e-4 < np.std(rounded - exact) / exact.std() < 0.5


@pytest.mark.fallback(1)
def test_a_wrong_bfloat16_pass_falls_back_to_the_float32_rewrite(bfloat16, monkeypatch, caplog):
    monkeypatch.setattr(pipelines, "BFLOAT16", (*pipelines.BFLOAT16, replace_sigmoid_with_softsign))
    net, x = get_model("se_resnet_small"), create_random_tensor(8, 3, 12, 12)
    initialize_network(net, [mx.cpu()], seed=0)
    fast = accelerate(net, x, precision="bfloat16")
    outputs_and_gradients(fast, x)
    assert "Training in float32" in caplog.text and not fast.fell_back


def test_auto_is_stored_and_resumes_exactly(bfloat16, tmp_path, monkeypatch, caplog):
    def run_training(**options):
        return fit(
            se_resnet((1,), (16,), 3, "small", 4),
            create_color_dataset(32),
            epochs=3,
            batch_size=8,
            ctx="cpu",
            **options,
        )

    uninterrupted = run_training()
    run_training(out=tmp_path, callbacks=[lambda run: True])
    assert (
        "in bfloat16" in caplog.text
        and json.loads((tmp_path / "run.json").read_text())["precision"] == "bfloat16"
    )
    monkeypatch.setattr(recipe_selection, "has_native_bfloat16", lambda: False)
    assert_same_weights(run_training(out=tmp_path, resume=True).net, uninterrupted.net)


def test_a_processor_without_it_trains_in_float32_and_logs_it(monkeypatch, caplog):
    monkeypatch.setenv("DNNL_MAX_CPU_ISA", "AVX2")
    fit(create_small_network(), create_color_dataset(9), epochs=1, precision="bfloat16", ctx="cpu")
    assert "no bfloat16" in caplog.text and "in float32:" in caplog.text
