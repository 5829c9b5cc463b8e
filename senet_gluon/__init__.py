"""Squeeze-and-Excitation networks for MXNet Gluon."""

import lazy_loader
import numpy

# A separately installed MXNet reads np.bool on import, and NumPy 1.26 lacks that name.
vars(numpy).setdefault("bool", bool)

# The names in __init__.pyi load on first use, because MXNet is slow to import and ONNX models don't need it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
