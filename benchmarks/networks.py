"""Our networks and the Gluon peers', by name."""

from senet_gluon import SEResidual, add_se, get_model, import_gluoncv
from senet_gluon.runtime import mx, nn


class BlogBlock(SEResidual):
    """The same layers, on the operators that the blog uses."""

    def hybrid_forward(self, F, x):
        y = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        gates = self.weight[1:](nn.GlobalAvgPool2D()(y))
        y = F.broadcast_mul(y, gates.reshape((0, 0, 1, 1)))
        return F.relu(y + (x if self.conv3 is None else self.bn3(self.conv3(x))))


def build(name, shape, options=None):
    """An initialized network: ours, or "blog:", "gluoncv:", "gluoncv2:" or "add_se:" and a name."""
    source, _, rest = name.partition(":")
    if source == "add_se":
        return add_se(build(rest, shape), mx.nd.zeros(shape))
    if source == "gluoncv":
        net = import_gluoncv().model_zoo.get_model(rest)
    elif source == "gluoncv2":
        from gluoncv2.model_provider import get_model as get_peer

        net = get_peer(rest, in_channels=shape[1])
        if shape[2] != 32:  # its last pool is 8x8
            net.features._children[list(net.features._children)[-1]] = nn.HybridLambda(
                lambda F, x: F.contrib.AdaptiveAvgPooling2D(x, output_size=1)
            )
    else:
        net = get_model(rest or name, in_channels=shape[1], **options or {})
        if source == "blog":
            net.apply(lambda b: isinstance(b, SEResidual) and setattr(b, "__class__", BlogBlock))
            net.features._children[str(len(net.features) - 2)] = nn.GlobalAvgPool2D()
    net.initialize(mx.init.Xavier())
    with mx.autograd.train_mode():
        net(mx.nd.zeros((1, *shape[1:])))
    return net
