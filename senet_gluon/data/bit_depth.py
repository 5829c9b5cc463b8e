"""Images of more than 8 bits, which often use a small part of their range."""

import numpy as np
from PIL import Image

from senet_gluon.data.decoding import BadImageError
from senet_gluon.errors import escape_control_characters

ValueRange = tuple[float, float]
FULL_16_BITS = (0.0, 65535.0)
_LARGEST_12_BIT = 4095


def convert_to_8_bits(values: np.ndarray, value_range: ValueRange | None, name: str) -> Image.Image:
    """With no range, only an image that plainly uses 16 bits can be converted."""
    if value_range is None:
        minimum, maximum = np.nanmin(values), np.nanmax(values)
        if (
            values.dtype.kind == "f"
            or minimum < 0
            or maximum > FULL_16_BITS[1]
            or 0 < maximum <= _LARGEST_12_BIT
        ):
            raise BadImageError(
                f"{escape_control_characters(name)}: its values run from {minimum:g} to {maximum:g}, and "
                f"the model was trained on "
                "8-bit images. Save it with 8 bits, or give the preprocessing a value_range."
            )
    low, high = value_range or FULL_16_BITS
    levels = np.nan_to_num((values.astype(np.float64) - low) * (255 / (high - low)))
    return Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))


def compute_extremes(values: np.ndarray) -> list[float]:
    """An image's minimum and maximum, then its 0.1% and 99.9% quantiles."""
    finite = values[np.isfinite(values)]
    return np.quantile(finite, [0, 1, 0.001, 0.999]).tolist() if finite.size else [np.nan] * 4


def compute_value_range(rows: np.ndarray) -> ValueRange | None:
    """One range for a data set, from each image's `extremes`. An 8-bit image has a row of NaN."""
    high_depth_rows = rows[~np.isnan(rows[:, 0])]
    if not len(high_depth_rows):
        return None
    minimum, maximum = high_depth_rows[:, 0].min(), high_depth_rows[:, 1].max()
    if (
        len(high_depth_rows) < len(rows) and minimum >= 0
    ):  # mixed with 8-bit images, so use the full range of a bit depth
        return (0.0, float(2 ** np.ceil(np.log2(max(maximum, 1) + 1)) - 1))
    low, high = high_depth_rows[:, 2].min(), high_depth_rows[:, 3].max()
    if not low < high:
        low, high = minimum, maximum if minimum < maximum else minimum + 1
    return (float(low), float(high))
