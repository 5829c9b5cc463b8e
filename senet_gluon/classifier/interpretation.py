"""Embeddings, the out-of-distribution score as a graph, and class activation maps."""

import numpy as np
from PIL import Image

from senet_gluon.errors import SenetError
from senet_gluon.graph.execution import GraphInterpreter, create_parameter_arrays, run_on_mxnet_thread
from senet_gluon.graph.head import SOFTMAXES, find_output_node
from senet_gluon.graph.ir import VARIABLE, Graph, Node, find_ancestors, op, parameter
from senet_gluon.graph.passes import pipelines
from senet_gluon.graph.se_blocks import is_feature_map
from senet_gluon.models.heads import find_feature_node, find_head
from senet_gluon.runtime import mx


def create_embedding_node(graph: Graph, with_squeezes: bool = True) -> Node:
    """The head's input, as (N, D). If that is a feature map under a convolution, its global average."""
    head = find_head(graph)
    features = head.inputs[0] if with_squeezes else find_feature_node(head)
    if head.op == "Convolution" and is_feature_map(shape := graph.infer_shapes()[features]):
        features = op(
            "Pooling",
            "embedding.pool",
            features,
            pool_type="avg",
            global_pool=True,
            kernel=(1,) * len(shape[2:]),
        )
    return op("Flatten", "embedding", features)


def create_similarity_node(graph: Graph, centers: np.ndarray) -> Node:
    """1 - ood_score. A runner is verified in this form, since the score can be too near 0 for a relative
    test.
    """
    unit = op("L2Normalization", "ood.unit", create_embedding_node(graph, with_squeezes=False))
    weight = parameter("ood.centers", centers, trainable=False)
    cosines = op("FullyConnected", "ood.cosines", unit, weight, num_hidden=len(centers), no_bias=True)
    return op("max", "ood.similarity", cosines, axis=1)


def compute_activation_map(graph: Graph, inputs: np.ndarray, label: int) -> np.ndarray:
    """Activation times gradient in the last feature map, summed over channels.

    For a pooled map under a linear head, that is the class activation map of Zhou et al. (2016).
    """
    graph = pipelines.rewrite(graph, pipelines.SALIENCY)
    shapes, head, logits = graph.infer_shapes(), find_head(graph), find_output_node(graph)
    logits = logits.inputs[0] if logits.op in SOFTMAXES else logits
    maps = [
        n
        for n in find_ancestors([find_feature_node(head)])
        if n.op != VARIABLE and len(shapes[n]) == 4 and is_feature_map(shapes[n])
    ]
    if not maps:
        raise SenetError("The network has no map before its head, so there is nothing to show.")
    last = maps[-1]
    values = last.clone()
    last.replace_with(op("elemwise_add", "", values, op(VARIABLE, "tap")))
    tapped = Graph([logits, values], graph.input_shape)

    def compute_contributions() -> np.ndarray:
        tap = mx.nd.zeros(shapes[last])
        tap.attach_grad()
        with mx.autograd.record(train_mode=False):
            scores, found = GraphInterpreter(tapped)(
                create_parameter_arrays(tapped) | {"data": mx.nd.array(inputs), "tap": tap}
            )
            score = scores.reshape(-1)[label]
        score.backward(train_mode=False)
        return (found.asnumpy() * tap.grad.asnumpy()).sum(axis=1)[0]

    coarse = run_on_mxnet_thread(compute_contributions)
    coarse = np.maximum(coarse, 0) if coarse.max() > 0 else coarse - coarse.min()
    height, width = graph.input_shape[2:]
    heat = np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))
    return heat / max(heat.max(), 1e-30)
