"""Training and prediction with PyTorch's operators, for the GPUs that MXNet can't drive."""

from senet_gluon.environment import import_extra

import_extra("torch", "gpu")  # a missing extra is one clear error
