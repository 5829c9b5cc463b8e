"""Reading a network's gates."""

from collections import OrderedDict

import numpy as np

from senet_gluon.errors import SenetError
from senet_gluon.graph.execution import Executable
from senet_gluon.graph.ir import Graph
from senet_gluon.graph.se_blocks import SEBlockMatch, find_se_blocks
from senet_gluon.graph.tracing import Example, get_example_arrays, trace
from senet_gluon.runtime import gluon, mx


def require_se_blocks(graph: Graph) -> list[SEBlockMatch]:
    if se_blocks := find_se_blocks(graph):
        return se_blocks
    raise SenetError("The network has no SE gates. add_se can give it some.")


def record_gates(net: gluon.HybridBlock, images: Example) -> "OrderedDict[str, np.ndarray]":
    """Each SE block's (N, C) gates in inference mode, first to last. It runs on a copy of `net`."""
    arrays = get_example_arrays(images)
    with mx.autograd.pause():
        graph = trace(net, *(array.shape for array in arrays))
    se_blocks = require_se_blocks(graph)
    run = Executable(
        graph.with_outputs([se_block.gates for se_block in se_blocks]), arrays[0].context, interpreted=True
    )
    values = run(*(array.asnumpy() for array in arrays))
    return OrderedDict(
        (se_block.name, gates.reshape(len(gates), -1)) for se_block, gates in zip(se_blocks, values)
    )
