"""From a graph to an ONNX model, by a table of operators."""

from senet_gluon.backends.onnx.builder import NotConvertibleError
from senet_gluon.backends.onnx.model import to_onnx, to_onnx_with_external_data

__all__ = ["NotConvertibleError", "to_onnx", "to_onnx_with_external_data"]
