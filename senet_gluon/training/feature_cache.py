"""Running a frozen backbone on an inference runtime, and caching its outputs."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from senet_gluon.backends.compilation import compile_graph
from senet_gluon.backends.runners import InferenceConfig
from senet_gluon.data.augmentation import Augmentation
from senet_gluon.data.loaders import Batch, BatchLoader, DatasetBatchLoader, load_network_inputs
from senet_gluon.data.samplers import Round, Sampler
from senet_gluon.environment import create_progress_bar
from senet_gluon.graph.ir import Graph

MAX_CACHE_BYTES = 1 << 30  # for each of training and validation


class FeatureExtractor:
    """From a batch of inputs to the graph's outputs, flattened and concatenated."""

    def __init__(self, graph: Graph, config: InferenceConfig) -> None:
        self._run = compile_graph(graph, replace(config, parallelize_batches=not config.on_gpu))
        shapes = graph.infer_shapes()
        self.width = sum(math.prod(shapes[node][1:]) for node in graph.outputs)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        if not len(inputs):
            return np.zeros((0, self.width), np.float32)
        return np.hstack([output.reshape(len(inputs), -1) for output in self._run(inputs)])


class FeatureLoader(BatchLoader):
    """Another loader's batches, as features. Without augmentation, as many as fit are cached."""

    def __init__(self, loader: DatasetBatchLoader, extractor: FeatureExtractor) -> None:
        self._loader, self._extractor, self.samples, self.sampler = (
            loader,
            extractor,
            loader.samples,
            loader.sampler,
        )
        is_deterministic = not loader.uses_global_generators and loader.augmentation == Augmentation()
        count = min(len(self.samples), MAX_CACHE_BYTES // (4 * extractor.width)) * is_deterministic
        self._cache = np.empty((count, extractor.width), np.float32)
        # In fixed batches, so that a resumed run gets the same rounding.
        sequential = DatasetBatchLoader(
            self.samples, loader.preprocessing, Sampler(count, 32), workers=loader.workers
        )
        with create_progress_bar(count, "frozen layers") as bar:
            for batch in sequential.iterate_batches() if count else ():
                self._cache[batch.indices] = extractor(batch.inputs)
                bar.update(len(batch.indices))

    @property
    def is_cached(self) -> bool:
        return len(self._cache) > 0

    def load_round(self, sampled: Round) -> Iterator[Batch]:
        loader = self._loader
        if not self.is_cached:
            yield from (replace(b, inputs=self._extractor(b.inputs)) for b in loader.load_round(sampled))
            return
        for indices in map(loader.shard.select, sampled.index_batches[sampled.start :]):
            features, is_cached = (
                np.empty((len(indices), self._extractor.width), np.float32),
                indices < len(self._cache),
            )
            features[is_cached] = self._cache[indices[is_cached]]
            features[~is_cached] = self._extractor(
                load_network_inputs(self.samples, indices[~is_cached], loader.preprocessing)
            )
            yield Batch(features, self.samples.labels[indices], indices)
