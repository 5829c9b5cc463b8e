"""Drawing an activation map over its photo."""

from dataclasses import replace

import numpy as np
from matplotlib import colormaps
from PIL import Image

from senet_gluon.data.decoding import Source
from senet_gluon.data.preprocessing import Preprocessing

_LONG_SIDE = 448


def create_overlay(source: Source, preprocessing: Preprocessing, heat: np.ndarray) -> Image.Image:
    """The network's input crop, blended with the activation map."""
    zoom = max(1, _LONG_SIDE // max(heat.shape))
    larger = replace(preprocessing, height=zoom * heat.shape[0], width=zoom * heat.shape[1])
    heat = np.asarray(Image.fromarray(heat).resize((larger.width, larger.height), Image.Resampling.BILINEAR))
    colors, fraction = 255 * colormaps["inferno"](heat)[:, :, :3], 0.35 + 0.2 * heat[:, :, None]
    return Image.fromarray(((1 - fraction) * larger.load_image(source) + fraction * colors).astype(np.uint8))
