"""A network together with its preprocessing and labels."""

import os
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, overload

import numpy as np
from PIL import Image

from senet_gluon.backends.runners import InferenceConfig, Runner
from senet_gluon.classifier.inference_only_model import InferenceOnlyModel
from senet_gluon.classifier.inputs import Images, is_one_sample, iterate_sources
from senet_gluon.classifier.manifest import Kind, Manifest
from senet_gluon.classifier.ood import DEFAULT_KNOWN_FRACTION, OodDetector
from senet_gluon.classifier.outputs import Logits, as_logits
from senet_gluon.classifier.scores import Scores
from senet_gluon.data.class_names import match_class_indices
from senet_gluon.data.decoding import BadImageError, Source
from senet_gluon.data.hashing import NO_IDS
from senet_gluon.data.in_memory import as_numpy
from senet_gluon.data.preprocessing import Preprocessing
from senet_gluon.environment import get_thread_count
from senet_gluon.errors import SenetError
from senet_gluon.objective import ObjectiveName, get_objective
from senet_gluon.parallel import ordered_map
from senet_gluon.storage import PathLike, create_directory_atomically

if TYPE_CHECKING:
    from senet_gluon.classifier.trainable_model import TrainableModel
    from senet_gluon.graph.ir import Graph
    from senet_gluon.runtime import gluon


@dataclass(frozen=True, slots=True)
class Prediction:
    """The top classes for one image, in descending order. `error` is set for an unreadable image.

    `chosen` is the predicted class or, for a multi-label model, every class with a probability over 0.5.
    `ood_score` is higher the further the image is from the training data, and `is_unknown` says whether it
    is over the model's threshold. Both are None for a model without a detector.
    A regression has `values` in place of probabilities: one for each of `labels`, in its units.
    """

    path: str | None
    labels: list[str]
    probabilities: list[float]
    error: str | None = None
    chosen: list[str] = field(default_factory=list)
    ood_score: float | None = None
    is_unknown: bool | None = None
    values: list[float] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.labels[0]


class _Compiled(NamedTuple):
    version: Hashable
    logits: Logits
    logits_and_score: Logits
    detector: OodDetector | None


class Classifier:
    """`net` takes NCHW inputs normalized by `preprocessing`, and gives a logit for each label.

    A network that ends in a softmax is noticed, and keeps its own probabilities.
    """

    def __init__(
        self,
        net: "gluon.Block | Graph | TrainableModel | InferenceOnlyModel",
        labels: Sequence[str],
        preprocessing: Preprocessing,
        *,
        objective: ObjectiveName = "single_label",
        target: InferenceConfig | None = None,
    ) -> None:
        self.labels = [str(label) for label in labels]
        self.preprocessing = preprocessing
        self.history: list[dict[str, float]] = []  # each epoch's metrics, after `fit`
        self.scores: Scores | None = None  # on the validation images, after `fit`
        self.trained_on = NO_IDS  # the sorted ids of the images that it was trained on
        self.known_fraction = DEFAULT_KNOWN_FRACTION  # of images like the training data, that aren't unknown
        self.objective = get_objective(objective)
        self._ood: tuple[OodDetector, int] | None = None  # with the digest of the weights that it fits
        self.target = target or InferenceConfig()
        self._lock = threading.Lock()
        self._set_network(net)

    def _set_network(self, net: "gluon.Block | Graph | TrainableModel | InferenceOnlyModel") -> None:
        self._compiled: _Compiled | None = None
        self._embedder: tuple[Hashable, Runner] | None = None
        if not isinstance(net, InferenceOnlyModel):
            from senet_gluon.classifier.trainable_model import TrainableModel

            net = net if isinstance(net, TrainableModel) else TrainableModel(net, self.preprocessing.shape)
        self._network: TrainableModel | InferenceOnlyModel = net

    @property
    def weights(self) -> "TrainableModel":
        if isinstance(self._network, InferenceOnlyModel):
            raise SenetError(
                "ONNX and int8 exports can only predict and evaluate. Use the run directory that it came "
                "from."
            )
        return self._network

    @property
    def net(self) -> "gluon.Block":
        """The Gluon block. Changes to it show in later predictions, and in `save`."""
        return self.weights.net

    @net.setter
    def net(self, net: "gluon.Block") -> None:
        self._set_network(net)

    @property
    def ood_detector(self) -> OodDetector | None:
        """None if there is none, or if the weights have changed since it was fitted."""
        return self._ood[0] if self._ood and self._ood[1] == self._compute_digest() else None

    @ood_detector.setter
    def ood_detector(self, detector: OodDetector | None) -> None:
        self._ood, self._compiled = (detector, self._compute_digest()) if detector else None, None

    def _compute_digest(self) -> int:
        with suppress(SenetError):  # an inference-only or untraceable network
            return self.weights.compute_digest()
        return 0

    def _compile(self) -> _Compiled:
        with self._lock:
            version, network = self._network.get_version(), self._network
            if self._compiled is None or self._compiled.version != version:
                detector = self.ood_detector
                if detector and not isinstance(network, InferenceOnlyModel):
                    from senet_gluon.classifier.interpretation import create_similarity_node

                    graph = network.get_graph()
                    run = network.compile(
                        self.target,
                        graph.with_outputs(
                            [graph.outputs[0], create_similarity_node(graph, detector.centers)]
                        ),
                    )
                else:
                    run = network.compile(self.target)
                shape = self.preprocessing.shape
                self._compiled = _Compiled(
                    version, as_logits(run, shape), as_logits(run, shape, bool(detector)), detector
                )
            return self._compiled

    def get_runner(self) -> Logits:
        """From normalized inputs to logits, for the network as it is now."""
        run = self._compile().logits
        return lambda inputs: self._validate_logits(run(inputs))

    @overload
    def predict(self, images: Image.Image | bytes | BinaryIO, *, top: int = 5) -> Prediction: ...  # type: ignore[overload-overlap]

    @overload
    def predict(
        self, images: list[Source] | tuple[Source, ...] | Iterator[Source], *, top: int = 5
    ) -> list[Prediction]: ...

    @overload
    def predict(self, images: Images, *, top: int = 5) -> Prediction | list[Prediction]: ...

    def predict(self, images: Images, *, top: int = 5) -> Prediction | list[Prediction]:
        """A `Prediction` for one path, PIL image or uint8 array; a list for a directory or for many."""
        predictions = []
        for prediction in self.stream(images, top=top):
            if prediction.error:
                raise BadImageError(prediction.error)
            predictions.append(prediction)
        return predictions[0] if is_one_sample(images, self.preprocessing) else predictions

    def stream(self, images: Images, *, top: int = 5) -> Iterator[Prediction]:
        """Yield predictions in constant memory. An unreadable image gets an `error` and is not fatal."""
        if not self.labels:
            raise SenetError("This network is no classifier. `logits` gives its first output.")
        if top < 1:
            raise SenetError(f"top must be at least 1; got {top}.")
        _, _, run, detector = self._compile()
        threshold = detector.compute_threshold(self.known_fraction) if detector else None
        for source, result in self._run(images, run):
            path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
            if isinstance(result, BadImageError):
                yield Prediction(path, [], [], str(result))
            else:
                yield self._create_prediction(path, result, top, threshold)

    def _create_prediction(
        self, path: str | None, row: np.ndarray, top: int, threshold: float | None
    ) -> Prediction:
        logits, score, is_unknown = (
            (row, None, None) if threshold is None else (row[:-1], float(row[-1]), bool(row[-1] > threshold))
        )
        self._validate_logits(logits)
        if not self.objective.has_classes:
            return Prediction(
                path, self.labels, [], ood_score=score, is_unknown=is_unknown, values=logits.tolist()
            )
        order = np.argsort(-logits, kind="stable")
        probabilities, answers = (
            self.objective.compute_probabilities(logits[None])[0],
            self.objective.predict_classes(logits[None])[0],
        )
        best, chosen = (
            [self.labels[index] for index in part] for part in (order[:top], order[answers[order]])
        )
        return Prediction(
            path,
            best,
            probabilities[order[:top]].tolist(),
            chosen=chosen,
            ood_score=score,
            is_unknown=is_unknown,
        )

    def embed(self, images: Images) -> np.ndarray:
        """(N, D): the features that the head reads, for one image or for many."""
        from senet_gluon.classifier.interpretation import create_embedding_node

        with self._lock:
            if self._embedder is None or self._embedder[0] != self.weights.get_version():
                graph = self.weights.get_graph()
                compiled = self.weights.compile(
                    self.target, graph.with_outputs([create_embedding_node(graph)])
                )
                self._embedder = (self.weights.get_version(), compiled)
            run, rows = self._embedder[1], []
        for _, row in self._run(images, lambda inputs: run(inputs)[0]):
            if isinstance(row, BadImageError):
                raise row
            rows.append(row)
        return np.array(rows)

    def explain(self, image: Source, label: str | int | None = None) -> np.ndarray:
        """The class activation map, from 0 to 1, at the input's size. `label` defaults to the top class."""
        from senet_gluon.classifier.interpretation import compute_activation_map

        if not is_one_sample(image, self.preprocessing):
            raise SenetError("explain takes one image.")
        inputs = self.preprocessing.normalise(
            self.preprocessing.load_image(*next(iterate_sources(image, self.preprocessing)))[None]
        )
        if label is None:
            index = self.logits(inputs).argmax()
        else:
            (index,) = match_class_indices([str(label)], np.zeros(1, int), self.labels, "The model")
        return compute_activation_map(self.weights.get_graph(), inputs, int(index))

    def logits(self, inputs: np.ndarray) -> np.ndarray:
        """The logits of normalized float NCHW images, or of arrays like the training arrays."""
        inputs = as_numpy(inputs)
        has_valid_type = inputs.dtype.kind == "f" or not self.preprocessing.takes_images
        if not has_valid_type or inputs.shape[1:] != self.preprocessing.shape or not len(inputs):
            shape = ("N", *self.preprocessing.shape)
            raise SenetError(f"Expected floats of shape {shape}; got {inputs.dtype} {inputs.shape}.")
        if not np.isfinite(inputs).all():
            raise SenetError("The inputs contain NaN or infinity.")
        return self.get_runner()(self.preprocessing.normalize_tensors(inputs.astype(np.float32, copy=False)))

    def _validate_logits(self, logits: np.ndarray) -> np.ndarray:
        if self.labels and logits.shape[-1] != len(self.labels):
            raise SenetError(f"The network has {logits.shape[-1]} outputs for {len(self.labels)} labels.")
        return logits

    def _run(self, images: Images, run: Logits) -> Iterator[tuple[Source, np.ndarray | BadImageError]]:
        """Each image with its outputs or its error. Decoding runs a batch ahead of the network."""

        def prepare(chunk: Sequence[tuple[Source, str]]) -> list[tuple[Source, np.ndarray | BadImageError]]:
            return [(source, self._try_decode(source, name)) for source, name in chunk]

        normalize = (
            self.preprocessing.normalise
            if self.preprocessing.takes_images
            else self.preprocessing.normalize_tensors
        )
        for chunk in ordered_map(
            prepare,
            batched(iterate_sources(images, self.preprocessing), self.preprocessing.prediction_batch_size),
            max(1, get_thread_count() // 2),
        ):
            good = [pixels for _, pixels in chunk if isinstance(pixels, np.ndarray)]
            rows = iter(run(normalize(np.stack(good))) if good else ())
            for source, pixels in chunk:
                yield source, next(rows) if isinstance(pixels, np.ndarray) else pixels

    def _try_decode(self, source: Source, name: str) -> np.ndarray | BadImageError:
        try:
            return (
                self.preprocessing.load_image
                if self.preprocessing.takes_images
                else self.preprocessing.load_tensor
            )(source, name)
        except BadImageError as error:
            return error

    def save(self, directory: PathLike) -> None:
        """Write a new directory that `load` opens."""
        with create_directory_atomically(directory) as staging:
            self.write_into(staging)

    def write_into(self, directory: Path) -> None:
        from senet_gluon.graph.serialization import serialize

        self.create_manifest("trainable").write(directory, serialize(self.weights.get_graph()))

    def create_manifest(self, kind: Kind, outputs: Sequence[str] = ("logits",)) -> Manifest:
        architecture = self.weights.get_architecture() if kind == "trainable" else None
        detector = self.ood_detector if kind in ("trainable", "symbol") or "ood_score" in outputs else None
        threshold = detector.compute_threshold(self.known_fraction) if detector else None
        return Manifest(
            kind,
            self.labels,
            self.preprocessing,
            self.objective.name,
            architecture,
            outputs,
            self.known_fraction,
            threshold,
            self.trained_on,
            detector,
        )
