"""Exports: a symbol for stock MXNet, its int8 form, and ONNX."""
