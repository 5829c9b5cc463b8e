"""A run's loaders, and the part of the network that reads their batches."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from senet_gluon.backends.compilation import compile_graph
from senet_gluon.backends.process_group import ProcessGroup
from senet_gluon.classifier.classifier import Classifier
from senet_gluon.classifier.outputs import as_logits
from senet_gluon.data.augmentation import Augmentation
from senet_gluon.data.deferring_loader import DeferringBatchLoader
from senet_gluon.data.gluon_loader import LoaderDataset
from senet_gluon.data.image_dataset import ImageDataset
from senet_gluon.data.loaders import BatchLoader, DatasetBatchLoader, GluonLoaderAdapter
from senet_gluon.data.progressive_resizing import ProgressiveResizing
from senet_gluon.data.samplers import HardExampleSampler, Sampler
from senet_gluon.graph.ir import Graph, Shape
from senet_gluon.graph.splitting import fix_statistics, split_at_frozen
from senet_gluon.graph.trace_verification import is_mode_independent, trace_and_verify
from senet_gluon.graph.tracing import GraphBlock, attach_values, get_named_parameters
from senet_gluon.models.initialization import GlobalStream, reseed
from senet_gluon.training.feature_cache import FeatureExtractor, FeatureLoader
from senet_gluon.training.resolution import ResolvedRun
from senet_gluon.training.state import Predictions, predict_dataset


class TrainingInputs:
    """If the first layers are frozen, the loaders give their outputs, and `forward` is the rest."""

    def __init__(self, run: ResolvedRun, fixed_means: set[str], group: ProcessGroup) -> None:
        self._run, self._group, net = run, group, run.model.net
        self.forward = net
        self.shape: Shape = (1, *run.config.preprocessing.shape)
        self._graph: Graph | None = None
        self._extractor: FeatureExtractor | None = None
        if (
            run.options.get("accelerate", True)
            and (run.frozen_names or fixed_means)
            and is_mode_independent(net, self.shape)
        ):
            self._graph = trace_and_verify(net, self.shape)
            fix_statistics(self._graph, fixed_means)
            if split := split_at_frozen(self._graph, run.frozen_names):
                self._graph, self._extractor = (
                    split.trainable,
                    FeatureExtractor(split.backbone, run.placement.inference_config),
                )
            self.forward, self.shape = (
                GraphBlock(self._graph, shared=get_named_parameters(net)),
                self._graph.input_shape,
            )
        self.train = self._create_loader(run.data.train, is_training=True)
        self.val = self._create_loader(run.data.val, is_training=False) if run.data.val else None

    @property
    def has_frozen_backbone(self) -> bool:
        return self._extractor is not None

    def get_graph(self) -> Graph:
        """Of `forward`, with the present weights."""
        self._graph = self._graph or trace_and_verify(self._run.model.net, self.shape)
        return attach_values(self._graph.copy(), self._run.model.net)

    def get_backend_loaders(self) -> tuple[BatchLoader, BatchLoader | None]:
        if self._run.placement.backend != "torch":
            return self.train, self.val
        return _defer_augmentation(self.train), self.val and _defer_augmentation(self.val)

    def compute_outputs(
        self, function: Callable[[np.ndarray], np.ndarray], loader: BatchLoader, max_count: float = math.inf
    ) -> Predictions:
        return predict_dataset(lambda batch: function(batch.inputs), loader, self._group, max_count)

    def predict(self, loader: BatchLoader, max_count: float = math.inf) -> Predictions:
        """With the present weights, on the inference runtime."""
        run = self._run
        target = run.placement.inference_config
        if self._extractor:
            target = replace(target, parallelize_batches=not target.on_gpu)
            runner = as_logits(compile_graph(self.get_graph(), target), self.shape[1:])
        else:  # which needn't be traceable
            runner = Classifier(
                run.model.net, run.class_names, run.config.preprocessing, target=target
            ).get_runner()
        empty = np.zeros((0, len(run.class_names)), np.float32)  # for a rank without samples
        return self.compute_outputs(
            lambda inputs: runner(inputs) if len(inputs) else empty, loader, max_count
        )

    def predict_validation(self) -> Predictions:
        return self.predict(self.val or self.train)

    def sample_training_data(self, count: int) -> BatchLoader:
        """A loader whose first `count` samples are a random choice, without augmentation."""
        if isinstance(self.train, FeatureLoader) and self.train.is_cached:
            return self.train
        return self._create_sampling_loader(self._run.data.train, count)

    def sample_validation_data(self, count: int) -> BatchLoader:
        """A loader whose first `count` samples are a random choice, unless it wraps a DataLoader."""
        assert self.val is not None
        if not (isinstance(self.val, FeatureLoader) and self.val.is_cached):
            return self._create_sampling_loader(self.val.samples, count)
        shuffled = copy.copy(self.val)
        shuffled.sampler = Sampler(len(self.val.samples), self.val.sampler.batch_size, seed=0)
        return shuffled

    def _create_sampling_loader(self, samples: ImageDataset, count: int) -> BatchLoader:
        if not isinstance(samples, LoaderDataset):
            samples = samples.draw_subset(count)
        return self._create_loader(samples, is_training=False)

    def _create_loader(self, samples: ImageDataset, is_training: bool) -> BatchLoader:
        run, kind = self._run, DatasetBatchLoader
        recipe, preprocessing, seed = run.config.recipe, run.config.preprocessing, run.config.seed
        sampler = Sampler(len(samples), recipe.batch_size, seed if is_training else None)
        if not is_training and run.placement.is_torch_gpu:  # small batches would leave the GPU idle
            sampler = Sampler(
                len(samples), max(recipe.batch_size, 2**20 // math.prod(preprocessing.shape[1:]))
            )
        if isinstance(samples, LoaderDataset):
            kind, sampler = GluonLoaderAdapter, Sampler(len(samples.loader), batch_size=1)
        elif is_training and recipe.focus > 1:
            sampler = HardExampleSampler(len(samples), recipe.batch_size, seed, recipe.focus, recipe.epochs)
        is_resized = is_training and recipe.first_size < 1
        loader = kind(
            samples,
            preprocessing,
            sampler,
            recipe.augmentation if is_training else Augmentation(),
            seed,
            self._group.shard,
            run.options.get("workers"),
            partial(reseed, seed, GlobalStream.TRANSFORMS),
            ProgressiveResizing(preprocessing, recipe.first_size, recipe.epochs) if is_resized else None,
            run.options.get("transform") if is_training else None,
        )
        return FeatureLoader(loader, self._extractor) if self._extractor else loader


def _defer_augmentation(loader: BatchLoader) -> BatchLoader:
    if (
        type(loader) is not DatasetBatchLoader
        or loader.samples.tensors
        or loader.transform
        or loader.augmentation.needs_host
    ):
        return loader
    deferring = DeferringBatchLoader(**vars(loader))
    deferring.preload()
    return deferring
