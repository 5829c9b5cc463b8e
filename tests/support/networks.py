"""SE networks as different people write them, with their input shapes and counts of sites."""

from senet_gluon import ECA, Attention, SqueezeExcitation, add_se, import_gluoncv, se_resnet
from senet_gluon.blocks.inverted_residual import InvertedResidual, SiLU
from senet_gluon.runtime import nn
from tests.helpers import create_random_tensor, create_small_network, randomize_parameters
from tests.support.random_networks import create_sequential


class HandWritten(nn.HybridBlock):
    def __init__(self, squeeze, apply):
        super().__init__()
        self.squeeze, self.apply_gates = squeeze, apply
        self.conv, self.norm, self.head = nn.Conv2D(6, 1), nn.BatchNorm(), nn.Dense(3)
        self.gate = nn.HybridSequential()
        self.gate.add(nn.Dense(4, "relu"), nn.Dense(6, "sigmoid"))

    def hybrid_forward(self, F, x):
        y = self.norm(self.conv(x))
        y = self.apply_gates(F, y, self.gate(self.squeeze(F, y)).reshape((0, 0, 1, 1)))
        return self.head(F.Pooling(F.relu(F.broadcast_add(y, y)), global_pool=True, pool_type="avg"))


class SkipAndPool(nn.HybridBlock):
    """As in a U-Net, one map is both pooled and gated."""

    def __init__(self, gate):
        super().__init__()
        self.conv, self.gate, self.head = nn.Conv2D(16, 3), gate, nn.Dense(3)

    def hybrid_forward(self, F, x):
        y = self.conv(x)
        return self.head(F.Pooling(y, kernel=(3, 3), pad=(1, 1)) + self.gate(F.identity(y)))


class Gated(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.weight = Attention(16)

    def hybrid_forward(self, F, x):
        return multiply(F, x, self.weight(x).reshape((0, 0, 1, 1)))


def silu_gate(channels):
    return Attention(channels, 4, activation=SiLU())


def pooled(kind):
    return lambda F, x: F.Pooling(x, global_pool=True, pool_type=kind)


def multiply(F, x, gates):
    return F.broadcast_mul(x, gates)


def with_layer(*layers):
    net = nn.HybridSequential()
    net.add(*layers, SqueezeExcitation(8, 2), nn.Dense(3))
    return net


def gluoncv_resnet():
    zoo = import_gluoncv().model_zoo
    return zoo.SE_ResNetV1(zoo.SE_BottleneckV1, [1, 1], [16, 32, 64], classes=3, thumbnail=True)


def with_added_gates():
    x = create_random_tensor(1, 3, 10, 10)
    return add_se(randomize_parameters(create_small_network(reduction=None), x), x, 4)


IMAGES = (4, 3, 10, 6)
NETWORKS = {
    "ours": (create_small_network, IMAGES, 2),
    "blog": (lambda: create_small_network(variant="blog", reduction=1), IMAGES, 2),
    "preact": (lambda: create_small_network(variant="preact"), IMAGES, 2),
    "odd widths": (lambda: se_resnet((1, 1), (5, 11), 3, "pooled", 2), IMAGES, 2),
    "grouped": (lambda: se_resnet((2,), (32,), 3, "small", 4, bottleneck=True, groups=2), IMAGES, 2),
    "down to 1x1": (lambda: se_resnet((1, 2), (8, 16), 3, "imagenet", 4), (8, 3, 8, 8), 3),
    "silu": (
        lambda: create_sequential(
            nn.Conv2D(8, 1), InvertedResidual((8, 16, 8), 5, 1, SiLU, silu_gate, nn.BatchNorm), nn.Dense(3)
        ),
        IMAGES,
        1,
    ),
    "gluoncv": (gluoncv_resnet, IMAGES, 2),
    "add_se": (with_added_gates, IMAGES, 2),
    "layer 2D": (lambda: with_layer(nn.Conv2D(8, 1)), IMAGES, 1),
    "layer 1D": (lambda: with_layer(nn.Conv1D(8, 3)), (4, 3, 10), 1),
    "layer 3D": (lambda: with_layer(nn.Conv3D(8, 1)), (2, 3, 4, 3, 2), 1),
    "pooling": (lambda: HandWritten(pooled("avg"), multiply), IMAGES, 1),
    "mean": (lambda: HandWritten(lambda F, x: x.mean((2, 3)), lambda F, x, g: multiply(F, g, x)), IMAGES, 1),
    "expanded": (lambda: HandWritten(pooled("avg"), lambda F, x, g: x * F.broadcast_like(g, x)), IMAGES, 1),
    "beside a max pool": (lambda: SkipAndPool(Gated()), IMAGES, 1),
    "layer beside a max pool": (lambda: SkipAndPool(SqueezeExcitation(16, 2)), IMAGES, 1),
    "max": (lambda: HandWritten(pooled("max"), multiply), IMAGES, 1),
    "max squeeze": (
        lambda: create_small_network(squeeze="max", excitation="hard_sigmoid", bottleneck=True),
        IMAGES,
        2,
    ),
    "tanh": (lambda: create_small_network(excitation="tanh"), IMAGES, 2),
    "eca": (lambda: create_small_network(gate=ECA), IMAGES, 2),
    "rows are no squeeze": (lambda: HandWritten(lambda F, x: x.mean(2), multiply), IMAGES, 0),
    "plain": (lambda: create_small_network(reduction=None), IMAGES, 0),
}


def build(name):
    make, shape, _ = NETWORKS[name]
    x = create_random_tensor(*shape)
    return randomize_parameters(make(), x), x
