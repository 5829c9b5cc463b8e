"""Choosing the preprocessing from the data set's statistics."""

import math
from collections.abc import Callable
from dataclasses import replace

from senet_gluon.classifier.classifier import Classifier
from senet_gluon.data.preprocessing import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    MAX_SIDE,
    Preprocessing,
    parse_size,
)
from senet_gluon.data.scanning import SMALL_SIDE, DatasetStatistics
from senet_gluon.data.splits import DatasetSplits
from senet_gluon.environment import log
from senet_gluon.errors import SenetError
from senet_gluon.graph.ir import Graph, Shape
from senet_gluon.graph.tracing import get_named_parameters, trace_structure
from senet_gluon.runtime import gluon

Size = int | str | tuple[int, int]
_DEFAULT_SIDE = 224
_ENLARGED_SIDE = 128  # of small images, for an ImageNet stem: 224 would cost three times as much
_MAX_SQUARE_ASPECT = 1.2
_MAX_CROP_RATIO = 1.03  # of a side to the part that a crop would keep, above which images are stretched


def choose_preprocessing(
    statistics: DatasetStatistics, size: Size | None = None, channels: int | None = None
) -> Preprocessing:
    """Small images keep their size. Others keep their shape, with at most the pixels of a 224 square."""
    color = statistics.color if channels is None else channels == 3
    mean, std = (IMAGENET_MEAN, IMAGENET_STD) if color else ((96.0,), (80.0,))
    if size is None and statistics.small:
        size = (statistics.height, statistics.width)
    elif size is None:
        side = (
            math.sqrt(statistics.height * statistics.width)
            if _get_dominant_aspect_ratio(statistics) != 1
            else min(statistics.height, statistics.width)
        )
        size = compute_size(statistics, min(_DEFAULT_SIDE, max(32, side)))
    return resize_preprocessing(statistics, Preprocessing(1, 1, mean, std), size)


def _get_dominant_aspect_ratio(statistics: DatasetStatistics) -> float:
    """The images' usual width over height, if most of them are wide or most are tall; else 1."""
    low, middle, high = statistics.aspect_quartiles
    return middle if low >= _MAX_SQUARE_ASPECT or high <= 1 / _MAX_SQUARE_ASPECT else 1


def compute_size(statistics: DatasetStatistics, side: float) -> tuple[int, int]:
    """A height and a width in the images' shape, with the area of a square of that side."""
    stretch = math.sqrt(_get_dominant_aspect_ratio(statistics))
    height, width = (min(MAX_SIDE, max(1, round(length))) for length in (side / stretch, side * stretch))
    return height, width


def resize_preprocessing(
    statistics: DatasetStatistics, preprocessing: Preprocessing, size: Size
) -> Preprocessing:
    """At a size, without a crop that could remove what distinguishes the classes."""
    height, width = parse_size(size)
    aspect = max(width, 1) / max(height, 1)
    stretch = (
        statistics.aspect_quartiles[0] < aspect / _MAX_CROP_RATIO
        or statistics.aspect_quartiles[2] > aspect * _MAX_CROP_RATIO
    )
    value_range = preprocessing.value_range or statistics.value_range
    return replace(
        preprocessing, height=height, width=width, stretch=stretch, value_range=value_range, crop_fraction=1.0
    )


def select_supported_size(
    validate_shape: Callable[[Shape], object], *choices: Preprocessing
) -> Preprocessing:
    """The first choice that the network accepts. `validate_shape` raises for an unsupported shape."""
    for choice in choices[:-1]:
        try:
            validate_shape((1, *choice.shape))
        except SenetError:
            continue
        return choice
    return choices[-1]


def adapt_preprocessing(
    start: Classifier, statistics: DatasetStatistics, size: Size | None = None, side: float | None = None
) -> Preprocessing:
    """A trained model's preprocessing, in the shape of other images. `side` sets the area, as a square's."""
    own, graph = start.preprocessing, start.weights.get_graph()
    side = side or math.sqrt(own.height * own.width)
    if statistics.small:
        side = min(side, _ENLARGED_SIDE)
    expected = resize_preprocessing(statistics, own, size or compute_size(statistics, side))
    unchanged = resize_preprocessing(statistics, own, (own.height, own.width))
    return (
        expected
        if size
        else select_supported_size(
            lambda shape: Graph(graph.outputs, shape).infer_shapes(), expected, unchanged
        )
    )


def infer_preprocessing(
    net: gluon.Block, data: DatasetSplits, channels: int | None = None, size: Size | None = None
) -> Preprocessing:
    """For a network that came without any."""
    statistics = data.statistics
    if data.train.tensors:
        return infer_tensor_preprocessing(data, size, standardizes=False)
    filters = [p.shape for p in get_named_parameters(net).values() if len(p.shape or ()) == 4]
    own_shape = choose_preprocessing(
        statistics, channels=channels or (filters[0][1] or None if filters else None)
    )
    if statistics.small or own_shape.height == own_shape.width:
        return own_shape
    square = resize_preprocessing(
        statistics, own_shape, min(_DEFAULT_SIDE, max(32, min(statistics.height, statistics.width)))
    )
    return select_supported_size(lambda shape: trace_structure(net, shape).infer_shapes(), own_shape, square)


def infer_tensor_preprocessing(data: DatasetSplits, size: Size | None, standardizes: bool) -> Preprocessing:
    """Raw values are standardized by channel. So are floats with `standardizes`, unless gray or RGB."""
    statistics, samples = data.statistics.tensors, data.train.sample_tensors()
    assert statistics is not None
    channels, *sides = statistics.shape
    depth, height, width = (1, 1, *(parse_size(size) if size else sides))[-3:]
    may_be_pictures = len(sides) == 2 and channels in (1, 3) and not statistics.is_raw
    is_from_to_tensor = bool(may_be_pictures and samples.min() >= 0 and samples.max() <= 1)
    mean, std = (0.0,) * channels, (255.0 if is_from_to_tensor else 1.0,) * channels
    if is_from_to_tensor:
        log.info("The tensors lie in 0..1, so `predict` will divide pixels by 255, as ToTensor does.")
    elif statistics.is_raw or (standardizes and not may_be_pictures):
        mean, std = statistics.mean, statistics.std
    return Preprocessing(
        height, width, mean, std, takes_images=is_from_to_tensor, spatial_dims=len(sides), depth=depth
    )


def is_small(preprocessing: Preprocessing) -> bool:
    return max(preprocessing.height, preprocessing.width) <= SMALL_SIDE
