"""A network with its preprocessing and labels: saving, loading, predicting and scoring.

MXNet is imported only where it is used, so that ONNX models run without it.
"""
