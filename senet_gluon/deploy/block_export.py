"""Exporting a Gluon network as it is, with any inputs and outputs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from senet_gluon.classifier.manifest import Kind, Manifest
from senet_gluon.data.preprocessing import Preprocessing
from senet_gluon.deploy.float_formats import convert_to_onnx, verify_export
from senet_gluon.environment import log
from senet_gluon.equivalence import generate_random_inputs
from senet_gluon.errors import SenetError
from senet_gluon.graph.head import ends_in_sigmoid
from senet_gluon.graph.ir import Graph, generalize_batch_size
from senet_gluon.graph.passes import pipelines
from senet_gluon.graph.se_blocks import is_feature_map
from senet_gluon.graph.serialization import serialize


def is_classifier(graph: Graph) -> bool:
    """One batch of images in, and one score for each class out."""
    shape = graph.infer_shapes()[graph.outputs[0]]
    return (
        _takes_images(graph)
        and len(graph.outputs) == 1
        and len(shape) > 1
        and not is_feature_map(shape)
        and not ends_in_sigmoid(graph)
    )


def _takes_images(graph: Graph) -> bool:
    return len(graph.input_shape) == 4 and not graph.other_inputs


def create_identity_preprocessing(graph: Graph) -> Preprocessing:
    _, channels, height, width = graph.input_shape
    return Preprocessing(height, width, (0.0,) * channels, (1.0,) * channels)


def write_block_export(graph: Graph, examples: Sequence[np.ndarray], kind: Kind, directory: Path) -> None:
    """With no labels. In ONNX, maps keep a free size if the network works at another."""
    portable = pipelines.rewrite_for_inference(graph)
    manifest = Manifest(
        kind, [], create_identity_preprocessing(graph) if _takes_images(graph) else None, "single_label"
    )
    inputs = [
        tuple(examples),
        tuple(
            generate_random_inputs(shape, 1)[0]
            for shape in generalize_batch_size(graph, len(examples[0]) + 2).input_shapes.values()
        ),
    ]
    content = (
        serialize(portable)
        if kind == "symbol"
        else [_convert_with_dynamic_axes(graph, portable, manifest) or convert_to_onnx(portable, manifest)]
    )
    if problem := verify_export(kind, content, graph, inputs):
        raise SenetError(f"The export differs from its source ({problem}), so it was removed.")
    manifest.write(directory, content)


def _convert_with_dynamic_axes(graph: Graph, portable: Graph, manifest: Manifest) -> bytes | None:
    larger = tuple(
        generate_random_inputs((*shape[:2], *(2 * side for side in shape[2:])), 1)[0]
        for shape in graph.input_shapes.values()
    )
    try:
        content = convert_to_onnx(portable, manifest, dynamic_spatial_axes=True)
        if verify_export("onnx", [content], graph, [larger]) is None:
            return content
    except Exception as error:  # the network, the converter or the runtime can each refuse another size
        log.debug("No free size: %s", error)
    log.info("The ONNX file takes the example's size only.")
    return None
