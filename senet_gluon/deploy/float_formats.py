"""ONNX conversion, and verification of a float export against its source."""

import json
from collections.abc import Callable, Sequence

import numpy as np

from senet_gluon.backends.runners import create_onnx_runner
from senet_gluon.classifier.manifest import Kind, Manifest
from senet_gluon.equivalence import OUTPUTS, Mismatch, Results, find_mismatch, name_outputs
from senet_gluon.errors import SenetError
from senet_gluon.graph.execution import Executable
from senet_gluon.graph.ir import Graph
from senet_gluon.graph.serialization import deserialize


def convert_to_onnx(graph: Graph, manifest: Manifest, dynamic_spatial_axes: bool = False) -> bytes:
    import onnx

    from senet_gluon.backends.onnx import NotConvertibleError, to_onnx

    described = {
        key: value
        for key, value in manifest.describe().items()
        if key in ("labels", "preprocessing", "objective", "ood_threshold")
    }
    try:
        content = to_onnx(
            graph,
            {key: json.dumps(value) for key, value in described.items()},
            dynamic_spatial_axes,
            manifest.outputs,
        )
    except NotConvertibleError as error:
        raise SenetError(f"{error} Use the symbol format.") from error
    onnx.checker.check_model(content)
    return content


def verify_export(
    kind: Kind,
    contents: list[bytes],
    source: Graph,
    inputs: Sequence[tuple[np.ndarray, ...]],
    as_exported: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> Mismatch | None:
    """Run the exported files on their runtime, and compare them with the unoptimized graph."""
    exported = (
        create_onnx_runner(contents[0])
        if kind == "onnx"
        else Executable(deserialize(contents, source.input_shape))
    )
    reference = Executable(source, interpreted=True)

    def name_squeezed(outputs: list[np.ndarray]) -> Results:
        """MXNet's `squeeze` without an axis also removes a batch axis of length 1, which ONNX keeps."""
        offsets = [node.name == "ood_score" for node in source.outputs]  # its error is relative to 1
        return name_outputs([output.squeeze() + offset for output, offset in zip(outputs, offsets)])

    actual = [name_squeezed(exported(*map(as_exported, arrays))) for arrays in inputs]
    return find_mismatch(actual, lambda *arrays: name_squeezed(reference(*arrays)), inputs, OUTPUTS)
