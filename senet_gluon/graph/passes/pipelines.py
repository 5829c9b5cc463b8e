"""Which passes run for which job, and in what order. docs/architecture.md gives the reasons."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from senet_gluon.graph.ir import Graph, generalize_batch_size
from senet_gluon.graph.passes import bfloat16, fusion, inference, int8, strides, training, workarounds

Pass = Callable[[Graph], None]  # edits a graph in place, and leaves alone what it doesn't recognize

CPU_TRAINING: tuple[Pass, ...] = (
    workarounds.decompose_prelu,
    training.prefer_onednn_operators,
    training.convert_scaling_to_convolution,
    training.convert_pooling_to_matmul,
    training.add_bias_to_frozen_convolutions,
    workarounds.copy_before_reshape,
    workarounds.isolate_reshaped_gradients,
)
# Follows those, where it is asked for.
BFLOAT16: tuple[Pass, ...] = (bfloat16.compute_in_bfloat16,)
# Without these, the unoptimized graph crashes or is wrong in CPU training.
TRAINABLE: tuple[Pass, ...] = (
    workarounds.isolate_1d_and_3d_batch_norms,
    workarounds.pad_3d_convolutions_explicitly,
)
# Goes first when gradients are recorded in inference mode, as for a saliency map.
SALIENCY: tuple[Pass, ...] = (workarounds.cast_max_pooling_to_float64,)

# For a graph that may go to a GPU, where adaptive pooling gives a whole plane to one thread.
PORTABLE: tuple[Pass, ...] = (inference.canonicalize_global_pooling,)
GPU_TRAINING: tuple[Pass, ...] = (workarounds.decompose_prelu, *PORTABLE)

# Stock operators, for any batch size and any device. Exports get these too.
PREDICTION: tuple[Pass, ...] = (
    inference.eliminate_identities,
    training.prefer_onednn_operators,
    *PORTABLE,
    inference.fold_batchnorm,
    inference.convert_gates_to_convolutions,
    inference.hoist_global_pooling,
    strides.hoist_strides,
)

# From an export graph to the fused float graph that is calibrated and quantized.
INT8_EXPORT: tuple[Pass, ...] = (
    int8.prepare_residual_adds,
    fusion.fuse_for_int8,
    int8.replace_sigmoid_activations,
)
# For a quantized graph at one batch size.
INT8_PREDICTION: tuple[Pass, ...] = (int8.shrink_before_dequantizing, int8.gate_by_batchnorm)


def rewrite(graph: Graph, passes: Sequence[Pass]) -> Graph:
    """The graph after the passes. The original is left alone, to check the result against."""
    graph = graph.copy()
    for edit in passes:
        edit(graph)
        graph.assign_unique_names()
    return graph


def rewrite_for_inference(graph: Graph) -> Graph:
    """A graph for prediction and export, which is valid at every batch size that the original is."""
    rewritten = rewrite(generalize_batch_size(graph), PREDICTION)
    return replace(rewritten, input_shape=graph.input_shape, other_inputs=graph.other_inputs)
