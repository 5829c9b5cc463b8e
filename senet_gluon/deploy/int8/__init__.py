"""Int8 export: calibration, selection of the layers that stay in float, and accuracy measurement."""

from senet_gluon.deploy.int8.quantization import write_int8

__all__ = ["write_int8"]
