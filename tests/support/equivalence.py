"""Comparison with plain Gluon in float64, which uses other kernels and no oneDNN layouts."""

import numpy as np

from senet_gluon import Classifier, Preprocessing, accelerate
from senet_gluon.graph.tracing import get_named_parameters, iterate_children
from senet_gluon.runtime import mx, nn
from tests.helpers import assert_close, create_random_tensor
from tests.support.random_networks import SHAPE, random_network


def outputs_and_gradients(net, x, train_mode=True):
    x = x.copy()
    x.attach_grad()
    mx.random.seed(0)
    with mx.autograd.record(train_mode):
        y = net(x)
    y.backward(
        create_random_tensor(*y.shape, seed=5).astype(y.dtype).as_in_context(y.context), train_mode=train_mode
    )
    params = get_named_parameters(net).items()
    grads = {name: param.grad().asnumpy() for name, param in params if param.grad_req != "null"}
    return {"output": y.asnumpy(), "input": x.grad.asnumpy(), **grads}


def assert_each_close(actual, expected, tolerance=1e-3):
    """Each gradient on its own. The floor is for those that are zero but for rounding."""
    floor = 2e-6 * max(np.linalg.norm(values) for values in expected.values())
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert np.linalg.norm(actual[name] - values) <= tolerance * np.linalg.norm(values) + floor, name


def wrap_classifier(net, shape=SHAPE, classes=3):
    unchanged = Preprocessing(*shape[2:], (0,) * shape[1], (1,) * shape[1])
    return Classifier(net, range(classes), unchanged)


def assert_predicts_as_gluon_does(net, shape=SHAPE):
    """Over several calls, since MXNet's layouts can change after the first."""
    model, x = wrap_classifier(net, shape), create_random_tensor(*shape, seed=3)
    for batch in (x, x[:1], x[1:2] * 2, x / 2):
        assert_close(model.logits(batch.asnumpy()), net(batch), 1e-3)


def assert_random_network_agrees(seed, reference_type="float64"):
    reference, net = random_network(seed), random_network(seed)
    if any(
        isinstance(block, nn.Dropout) for _, block in iterate_children(net)
    ):  # its masks depend on the type
        reference_type = "float32"
    reference.cast(reference_type)
    fast = accelerate(net, create_random_tensor(*SHAPE))
    for x in (create_random_tensor(*SHAPE, seed=7), create_random_tensor(*SHAPE, seed=8)):
        expected = outputs_and_gradients(reference, x.astype(reference_type))
        assert_each_close(outputs_and_gradients(fast, x), expected)
    assert_predicts_as_gluon_does(net)
