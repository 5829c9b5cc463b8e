"""`export`: write a model for deployment, and check what was written."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, cast, get_args

import numpy as np

from senet_gluon.classifier.classifier import Classifier
from senet_gluon.classifier.interpretation import create_embedding_node, create_similarity_node
from senet_gluon.classifier.loading import as_classifier, load
from senet_gluon.classifier.manifest import Kind
from senet_gluon.data.sources import DataSource
from senet_gluon.deploy.block_export import create_identity_preprocessing, is_classifier, write_block_export
from senet_gluon.deploy.float_formats import convert_to_onnx, verify_export
from senet_gluon.deploy.int8 import write_int8
from senet_gluon.deploy.serving_example import write_example
from senet_gluon.environment import log
from senet_gluon.equivalence import OUTPUTS, Mismatch, find_mismatch, generate_random_inputs, name_outputs
from senet_gluon.errors import SenetError
from senet_gluon.graph.head import ends_in_sigmoid
from senet_gluon.graph.ir import Graph, op
from senet_gluon.graph.passes import pipelines
from senet_gluon.graph.passes.normalization import add_normalization
from senet_gluon.graph.serialization import serialize
from senet_gluon.graph.trace_verification import trace_and_verify
from senet_gluon.graph.tracing import Example, get_example_arrays, get_example_shapes, remove_loss_layer
from senet_gluon.runtime import gluon
from senet_gluon.storage import PathLike, create_directory_atomically

Format = Literal["symbol", "onnx", "timm"]
OutputName = Literal["logits", "embedding", "ood_score"]


def export(
    model: Classifier | gluon.Block | PathLike,
    out: PathLike,
    *,
    format: Format = "symbol",
    int8: DataSource = None,
    example: Example | None = None,
    labels: Sequence[str] | None = None,
    outputs: Sequence[OutputName] = ("logits",),
) -> Path:
    """Write a new export directory. `int8` is the data to calibrate on.

    `outputs` selects a classifier's outputs, in their order, from logits, embedding and ood_score.

    A bare Gluon network needs an `example` batch, or a tuple of them. Its export takes the same inputs.
    """
    if format not in get_args(Format):
        raise SenetError(f"Unknown format {format!r}. Use symbol, onnx or timm.")
    if int8 is not None and format == "timm":
        raise SenetError("int8 is for the symbol and ONNX formats.")
    is_block = isinstance(model, gluon.Block)
    source = None if is_block else as_classifier(model)
    graph = (
        source.weights.get_graph()
        if source
        else trace_and_verify(remove_loss_layer(model), *get_example_shapes(example))
    )
    if source and ends_in_sigmoid(graph):
        raise SenetError("The network ends in a sigmoid. Remove it, and pass objective='multi_label'.")
    if not all(np.isfinite(values).all() for values in graph.get_parameters().values()):
        raise SenetError("The model has weights that aren't finite, so nothing was exported.")
    if labels is not None and (source or not is_classifier(graph)):
        raise SenetError(
            "labels applies only to a Gluon block that classifies images. A Classifier has its own."
        )
    if source and example is not None:
        raise SenetError("example applies only to a Gluon block. A Classifier has its own input shape.")
    if source is None and is_classifier(graph):
        class_count = graph.infer_shapes()[graph.outputs[0]][1]
        names = [*map(str, range(class_count))] if labels is None else labels
        if len(names) != class_count:
            raise SenetError(f"The network has {class_count} outputs, but there are {len(names)} labels.")
        source = Classifier(graph.copy(batch=1), names, create_identity_preprocessing(graph))
    outputs = _validate_outputs(outputs, source, is_float=int8 is None and format != "timm")
    if (
        source
        and (int8 is not None or format == "timm")
        and not (source.objective.has_classes and source.preprocessing.spatial_dims == 2)
    ):
        raise SenetError(
            "int8 and timm exports are for image classifiers. Export a float symbol or ONNX file."
        )
    with create_directory_atomically(out) as staging:
        if source is None:
            if int8 is not None or format == "timm":
                raise SenetError("Only a classifier can be exported in int8 or for timm.")
            write_block_export(
                graph, [array.asnumpy() for array in get_example_arrays(example)], format, staging
            )
        elif format == "timm":
            _write_timm(source, staging)
        elif int8 is not None:
            write_int8(_create_export_graph(source, graph), source, format == "onnx", int8, staging)
        else:
            _write_float(source, format, outputs, staging)
        if source:
            write_example(format, staging)
    return Path(out)


def _validate_outputs(
    outputs: Sequence[OutputName], source: Classifier | None, is_float: bool
) -> tuple[OutputName, ...]:
    names = cast(tuple[OutputName, ...], tuple(outputs.split(",") if isinstance(outputs, str) else outputs))
    if not names or len(set(names) & set(get_args(OutputName))) < len(names):
        raise SenetError(f"outputs takes each of logits, embedding and ood_score at most once; got {names}.")
    if names != ("logits",) and not (source and is_float):
        raise SenetError(
            "outputs applies only to a classifier that is exported as a float symbol or ONNX file."
        )
    if source and "ood_score" in names and not source.ood_detector:
        raise SenetError(
            "The model has no ood_score: it wasn't trained by this release, or its weights have changed "
            "since. Train it, for example with --weights MODEL --quick."
        )
    return names


def _select_outputs(source: Classifier, names: Sequence[OutputName]) -> Graph:
    graph, detector = source.weights.get_graph(), source.ood_detector
    if names == ("logits",):
        return graph
    nodes = {"logits": graph.outputs[0], "embedding": create_embedding_node(graph)}
    if detector:
        nodes["ood_score"] = op(
            "_rminus_scalar", "ood_score", create_similarity_node(graph, detector.centers), scalar=1
        )
    return graph.with_outputs([nodes[name] for name in names])


def _create_export_graph(source: Classifier, graph: Graph) -> Graph:
    mean, std = np.array(source.preprocessing.mean), np.array(source.preprocessing.std)
    return add_normalization(pipelines.rewrite_for_inference(graph), mean, std)


def _generate_random_batches(source: Classifier) -> list[np.ndarray]:
    """Batches of one and of two, normalized."""
    if not source.preprocessing.takes_images:
        return np.split(generate_random_inputs((3, *source.preprocessing.shape), 1)[0], [1])
    channels, height, width = source.preprocessing.shape
    pixels = np.random.default_rng(0).integers(256, size=(3, height, width, channels), dtype=np.uint8)
    return np.split(source.preprocessing.normalise(pixels), [1])


def _write_float(source: Classifier, kind: Kind, outputs: Sequence[OutputName], directory: Path) -> None:
    graph = _select_outputs(source, outputs)
    manifest, portable = source.create_manifest(kind, outputs), _create_export_graph(source, graph)
    contents = [convert_to_onnx(portable, manifest)] if kind == "onnx" else serialize(portable)
    inputs = [(batch,) for batch in _generate_random_batches(source)]
    _raise_on_mismatch(verify_export(kind, contents, graph, inputs, source.preprocessing.denormalize))
    manifest.write(directory, contents)


def _write_timm(source: Classifier, directory: Path) -> None:
    from senet_gluon.deploy.timm_format import write_timm

    write_timm(source, directory)
    unoptimized, inputs = load(directory), _generate_random_batches(source)
    actual = [name_outputs([unoptimized.get_runner()(batch)]) for batch in inputs]
    _raise_on_mismatch(
        find_mismatch(actual, lambda batch: name_outputs([source.get_runner()(batch)]), inputs, OUTPUTS)
    )


def _raise_on_mismatch(problem: Mismatch | None) -> None:
    if problem:
        raise SenetError(f"The export differs from its source ({problem}), so it was removed.")
    log.info("The export matches its source.")
