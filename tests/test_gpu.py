"""What only a real GPU can show. `scripts/check-gpu` runs these."""

import pytest

from senet_gluon import accelerate, evaluate, fit, load, report_gates
from senet_gluon.devices import count_gpus
from senet_gluon.runtime import mx
from tests.helpers import assert_close, assert_same_weights, create_color_dataset, create_small_network
from tests.support.equivalence import assert_each_close, outputs_and_gradients
from tests.support.networks import build

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not count_gpus(), reason="needs a GPU that MXNet can drive"),
]
IMAGES, LABELS = create_color_dataset(48)


def test_the_default_is_every_gpu_and_the_result_runs_on_the_cpu(tmp_path):
    model = fit(create_small_network(), (IMAGES, LABELS), epochs=6, batch_size=16, out=tmp_path)
    assert model.net.output.weight.list_ctx() == [mx.gpu(index) for index in range(count_gpus())]
    assert evaluate(model, (IMAGES, LABELS))["top1"] == evaluate(tmp_path, (IMAGES, LABELS))["top1"] > 0.9


def test_gradients_match_the_cpus():
    net, x = build("ours")
    expected = outputs_and_gradients(net, x)
    net.collect_params().reset_ctx(mx.gpu())
    fast = accelerate(net, x.as_in_context(mx.gpu()))
    assert_each_close(outputs_and_gradients(fast, x.as_in_context(mx.gpu())), expected, 1e-2)
    assert not fast.fell_back


def test_deterministic_runs_are_identical():
    first, second = (
        fit(create_small_network(), (IMAGES, LABELS), epochs=3, ctx="gpu:0", deterministic=True)
        for _ in range(2)
    )
    assert_same_weights(first.net, second.net)


def test_prediction_and_the_gate_report(trained, tmp_path):
    model, inputs = load(trained, ctx="gpu"), mx.nd.random.normal(shape=(5, 1, 28, 28))
    assert_close(model.logits(inputs), load(trained).logits(inputs), 1e-2)
    assert len(report_gates(model, None, tmp_path).sites) == 3
