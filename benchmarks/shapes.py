"""Shapes that nothing was tuned on: the rewrites must never make a network slower."""

import numpy as np

from benchmarks.harness import compare, create_contender
from benchmarks.networks import build
from senet_gluon import Classifier, Preprocessing
from senet_gluon.graph.tracing import trace
from senet_gluon.runtime import mx, release_idle_threads

CASES = [
    ("se_resnet20", (37, 3, 24, 40), {}),
    ("se_resnet20", (33, 3, 32, 32), {"widths": (13, 27, 50)}),
    ("se_resnext50_32x4d", (3, 3, 160, 96), {}),
    ("add_se:gluoncv:mobilenetv2_1.0", (5, 3, 128, 128), {}),
    ("resnet18", (7, 3, 64, 64), {}),
]


def create_predictor(name, shape, rewritten, options):
    net, x = build(name, shape, options), np.random.rand(*shape).astype("f")
    if not rewritten:
        net.hybridize(static_alloc=True, static_shape=True)
        batch = mx.nd.array(x)
        release_idle_threads()
        return lambda: net(batch).asnumpy()
    graph = trace(net, (1, *shape[1:]))
    labels = range(graph.infer_shapes()[graph.outputs[0]][1])
    model = Classifier(graph, labels, Preprocessing(*shape[2:], (0,) * 3, (1,) * 3))
    return lambda: model.logits(x)


def main(temporary_directory, peers):
    for name, shape, options in CASES:
        for job, function in (
            ("Training step", "step.create_step"),
            ("Inference", "shapes.create_predictor"),
        ):
            contenders = {
                label: create_contender(function, name, shape, rewritten, options)
                for label, rewritten in (("rewritten", True), ("only hybridized", False))
            }
            compare(f"{job} of {name} {options or ''} on {shape}", contenders, rounds=3, seconds=0.3)
