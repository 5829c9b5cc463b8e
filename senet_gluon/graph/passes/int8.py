"""Rewrites that prepare a graph for int8, or speed up one that is in int8."""

import numpy as np

from senet_gluon.graph.ir import GET_ITEM, Graph, op, parameter
from senet_gluon.graph.se_blocks import find_se_blocks, is_feature_map

_QUANTIZE, _DEQUANTIZE = "_contrib_quantize_v2", "_contrib_dequantize"


def prepare_residual_adds(graph: Graph) -> None:
    """Put an identity depthwise convolution after each gate, for fusion to merge the add and ReLU into.

    That lets an int8 network add in int8. In float it gains nothing.
    """
    shapes, consumers = graph.infer_shapes(), graph.find_consumers()
    for se_block in find_se_blocks(graph, shapes):
        (add, *others), shape = consumers[se_block.scale], shapes[se_block.scale]
        if others or add.op != "elemwise_add" or len(shape) != 4 or not is_feature_map(shape):
            se_block.log_skipped_pass(
                "prepare_residual_adds", "it doesn't lead straight into an add of 2D maps"
            )
            continue
        if any(source.op == "Convolution" and len(consumers[source]) == 1 for source in add.inputs):
            se_block.log_skipped_pass("prepare_residual_adds", "the shortcut's own convolution serves")
            continue
        ones = parameter(f"{se_block.name}.identity_weight", np.ones((shape[1], 1, 1, 1)))
        depthwise = {"kernel": (1, 1), "num_filter": shape[1], "num_group": shape[1], "no_bias": True}
        identity = op("Convolution", f"{se_block.name}.identity", se_block.scale, ones, **depthwise)
        add.inputs = [identity if source is se_block.scale else source for source in add.inputs]


def replace_sigmoid_activations(graph: Graph) -> None:
    """The quantizer prints two warnings for each `Activation` of this kind."""
    for node in graph.sort_topologically():
        if node.get("act_type") == "sigmoid":
            node.replace_with(op("sigmoid", "", *node.inputs))


def gate_by_batchnorm(graph: Graph) -> None:
    """For one image, apply gates as the gamma of a BatchNorm, which keeps oneDNN's layout.

    This must come after fusion, which would fold the first image's gates into a convolution.
    """
    shapes, consumers = graph.infer_shapes(), graph.find_consumers()
    for se_block in find_se_blocks(graph, shapes):
        shape = shapes[se_block.features]
        if shape[0] != 1 or len(shape) != 4 or shape != shapes[se_block.scale] or not is_feature_map(shape):
            se_block.log_skipped_pass("gate_by_batchnorm", "it doesn't scale the 2D map of a single image")
            continue
        gamma = op("Reshape", f"{se_block.name}.gamma", se_block.gates, shape=(shape[1],))
        constants = [
            parameter(f"{se_block.name}.{name}", np.full(shape[1], value))
            for name, value in (("zero_beta", 0), ("zero_mean", 0), ("unit_variance", 1))
        ]
        options = {"eps": 1e-12, "fix_gamma": False, "use_global_stats": True}
        consumer, *others = consumers[se_block.scale]
        if se_block.features.op == _DEQUANTIZE and consumer.op == _QUANTIZE and not others:
            # Scale the int8 map itself, so that it is never converted to float and back.
            data, low, high = se_block.features.inputs
            limits = {key: consumer.attrs[key] for key in ("min_calib_range", "max_calib_range")}
            inputs = (data, gamma, *constants, low, high)
            if consumer.get_float("min_calib_range") < 0:
                consumer.replace_with(op("_contrib_quantized_batch_norm", "", *inputs, **options, **limits))
                continue
        se_block.scale.replace_with(op("BatchNorm", "", se_block.features, gamma, *constants, **options))


def shrink_before_dequantizing(graph: Graph) -> None:
    """Average an int8 map in 4x4 or 2x2 tiles before its squeeze, to convert less of it to float."""
    shapes = graph.infer_shapes()
    for se_block in find_se_blocks(graph, shapes):
        source, (height, width) = se_block.squeeze.inputs[0], shapes[se_block.squeezed][-2:]
        # Enough tiles must be left for their rounding errors to cancel.
        tiles = [n for n in (4, 2) if height % n == width % n == 0 and height * width >= 49 * n * n]
        if source.op == _DEQUANTIZE and se_block.squeeze.get("pool_type") == "avg" and tiles:
            window = {"kernel": (tiles[0],) * 2, "stride": (tiles[0],) * 2, "pool_type": "avg"}
            pooled = op("_contrib_quantized_pooling", f"{se_block.name}.tiles", *source.inputs, **window)
            limits = [op(GET_ITEM, f"{pooled.name}.{index}", pooled, index=index) for index in (1, 2)]
            se_block.squeeze.inputs = [op(_DEQUANTIZE, f"{pooled.name}.float", pooled, *limits)]
        else:
            se_block.log_skipped_pass(
                "shrink_before_dequantizing", "its map isn't in int8, or has too few tiles"
            )
