"""Seeded networks of layers that use different memory layouts, forked and joined in any order.

The tests draw a handful, and the benchmark row `random_networks` draws thousands.
"""

import numpy as np

from senet_gluon import Attention, SEResidual, SqueezeExcitation
from senet_gluon.runtime import nn
from tests.helpers import create_random_tensor, randomize_parameters

SHAPE = (4, 3, 9, 8)
JOINS = [
    lambda F, x, a, b: a + b,
    lambda F, x, a, b: a * b,
    lambda F, x, a, b: a + x + b,
    lambda F, x, a, b: (a + b).relu() + a,
    lambda F, x, a, b: F.concat(a, b).slice_axis(axis=1, begin=0, end=None).split(2)[1] + a,
]


class Branches(nn.HybridBlock):
    def __init__(self, left, right, join):
        super().__init__()
        self.left, self.right, self.join = left, right, join

    def hybrid_forward(self, F, x):
        return self.join(F, x, self.left(x), self.right(x))


class GatedByItsInput(nn.HybridBlock):
    """The gates are computed from one map, and scale another."""

    def __init__(self, width, layer):
        super().__init__()
        self.layer, self.gate = layer, Attention(width, 2)

    def hybrid_forward(self, F, x):
        return F.broadcast_mul(self.layer(x), self.gate(x).reshape((0, 0, 1, 1)))


def create_sequential(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


def random_network(seed):
    random = np.random.default_rng(seed)
    width = int(random.choice([8, 12, 16, 20, 24, 32]))
    shared = nn.Conv2D(width, 3, padding=1, in_channels=width)
    activations = [
        *(lambda kind=kind: nn.Activation(kind) for kind in ("relu", "relu", "tanh", "sigmoid", "softrelu")),
        *(nn.PReLU, nn.GELU, nn.ELU, nn.SELU, nn.Swish),
        lambda: nn.PReLU(in_channels=width),
        lambda: nn.LeakyReLU(0.1),
        lambda: nn.HybridLambda(lambda F, x: x.clip(0, 6)),
    ]
    kinds = [
        lambda: nn.Conv2D(width, 3, padding=1),
        lambda: nn.Conv2D(width, 1, use_bias=False),
        lambda: nn.Conv2D(width, 3, padding=1, groups=width),
        lambda: nn.Conv2D(width, 1, groups=4),
        lambda: create_sequential(nn.Conv2D(width, 3, padding=1), nn.BatchNorm()),
        lambda: shared,
        lambda: nn.Conv2D(width, 3, padding=1, in_channels=width, params=shared.params),
        lambda: nn.MaxPool2D(3, 1, 1),
        lambda: nn.AvgPool2D(3, 1, 1),
        lambda: random.choice(activations)(),
        lambda: random.choice(activations)(),
        lambda: nn.Dropout(0.2),
        lambda: nn.HybridLambda(random.choice(["identity", "relu"]).item()),
        lambda: nn.HybridLambda(lambda F, x: x * 1),
        lambda: SqueezeExcitation(width, 2),
        lambda: SEResidual(width, preact=random.random() < 0.5),
        lambda: GatedByItsInput(width, layer()),
        nn.BatchNorm,
    ]

    def layer():
        return random.choice(kinds)()

    forks = random.random(4) < 0.4
    body = [Branches(layer(), layer(), random.choice(JOINS)) if fork else layer() for fork in forks]
    net = create_sequential(nn.Conv2D(width, 3), *body, nn.GlobalAvgPool2D(), nn.Dense(3))
    return randomize_parameters(net, create_random_tensor(*SHAPE), seed)
