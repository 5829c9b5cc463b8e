"""The Gluon blocks, as plain as the blog's. Their speed comes from `graph`."""

import senet_gluon.muon  # noqa: F401  (so that Trainer(params, "muon") works in any project with these blocks)
from senet_gluon.blocks.attention import ECA, Attention, GlobalAvgPool, SqueezeExcitation
from senet_gluon.blocks.residual import Residual, SEResidual
from senet_gluon.blocks.variants import Bottleneck

__all__ = ["ECA", "Attention", "Bottleneck", "GlobalAvgPool", "Residual", "SEResidual", "SqueezeExcitation"]
