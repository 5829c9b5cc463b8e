"""`report_gates`: statistics and ablations of each SE block's gates on a data set."""

import copy
import json
from dataclasses import asdict, dataclass, replace
from itertools import pairwise

import numpy as np

from senet_gluon.classifier.classifier import Classifier
from senet_gluon.classifier.evaluation import evaluate
from senet_gluon.classifier.loading import as_classifier
from senet_gluon.classifier.scores import Scores
from senet_gluon.classifier.trainable_model import TrainableModel
from senet_gluon.data.image_dataset import ImageDataset
from senet_gluon.data.loaders import iterate_sequential_batches
from senet_gluon.data.sources import DataSource, read_splits, select_evaluation_split
from senet_gluon.environment import create_progress_bar
from senet_gluon.errors import escape_control_characters
from senet_gluon.gates.plots import plot_class_means, plot_depth
from senet_gluon.gates.recording import require_se_blocks
from senet_gluon.gates.statistics import GateStatistics
from senet_gluon.graph.ir import Graph, op, parameter
from senet_gluon.graph.se_blocks import skip_reshapes
from senet_gluon.storage import PathLike, create_directory_atomically

FORMAT_VERSION = 1


@dataclass(frozen=True)
class BlockReport:
    name: str
    channels: int
    class_dependence: float
    frozen_top1: float
    flags: list[str]
    constant_channels: list[int]
    saturated_channels: list[int]


@dataclass(frozen=True)
class GateReport:
    top1: float
    count: int
    labels: list[str]
    sites: list[BlockReport]
    metric_title: str = "accuracy"  # what `top1` holds

    def table(self) -> str:
        width = max(len(se_block.name) for se_block in self.sites)
        lines = [
            f"{self.metric_title.capitalize()} {self.top1:.2%} on {self.count} images",
            f"{'block':<{width}}  channels  constant  saturated  class effect  {self.metric_title:>8} if "
            f"frozen",
        ]
        for block in self.sites:
            constant_count, saturated_count = len(block.constant_channels), len(block.saturated_channels)
            counts = f"{block.channels:>10}{constant_count:>10}{saturated_count:>11}"
            scores = f"{block.class_dependence:>14.2f}{block.frozen_top1:>20.2%}"
            name, flags = escape_control_characters(block.name), " ".join(block.flags)
            lines.append(f"{name:<{width}}{counts}{scores}  {flags}".rstrip())
        return "\n".join(lines)


def report_gates(model: Classifier | PathLike, data: DataSource, out: PathLike) -> GateReport:
    """Write plots and their numbers to a new directory. It makes one pass over the data for each SE block."""
    classifier = as_classifier(model)
    graph = classifier.weights.get_graph()
    samples = select_evaluation_split(read_splits(data, objective=classifier.objective.name)).remap_labels(
        classifier.labels, "The model", classifier.objective
    )
    with create_directory_atomically(out) as directory:
        require_se_blocks(graph)
        scores = evaluate(classifier, samples)
        top1 = _get_main_score(scores)
        names, grouped = _group_by_class(classifier, samples)
        statistics = _collect(graph, classifier, grouped, len(names))
        sites = []
        for index, se_block in enumerate(statistics):
            frozen = _replace_graph(classifier, _freeze(graph, index, se_block.mean))
            summary = (se_block.class_dependence, _get_main_score(evaluate(frozen, samples)), se_block.flags)
            channels = (se_block.constant.tolist(), se_block.saturated.tolist())
            sites.append(BlockReport(se_block.name, len(se_block.mean), *summary, *channels))
        report = GateReport(top1, scores["count"], names, sites, classifier.objective.metric_title)
        (directory / "gates.json").write_text(
            json.dumps(
                {
                    "format_version": FORMAT_VERSION,
                    **{k: v for k, v in asdict(report).items() if k != "metric_title"},
                }
            )
        )
        means = {se_block.name: se_block.class_means.astype(np.float32) for se_block in statistics}
        np.savez_compressed(directory / "class_means.npz", **means)  # type: ignore[arg-type]
        plot_class_means(statistics, names, directory / "class_means.png")
        plot_depth(
            statistics, [100 * (top1 - se_block.frozen_top1) for se_block in sites], directory / "depth.png"
        )
    return report


def _get_main_score(scores: Scores) -> float:
    return scores["r2"] if "r2" in scores else scores["top1"]


def _group_by_class(classifier: Classifier, samples: ImageDataset) -> tuple[list[str], ImageDataset]:
    """For a regression, the quartiles of the first target take the place of classes."""
    if classifier.objective.has_classes:
        return classifier.labels, samples
    edges = np.quantile(samples.labels[:, 0], np.linspace(0, 1, 5))
    names = [f"{low:.3g} to {high:.3g}" for low, high in pairwise(edges)]
    return names, replace(samples, labels=np.searchsorted(edges[1:-1], samples.labels[:, 0]))


def _replace_graph(classifier: Classifier, graph: Graph) -> Classifier:
    weights = TrainableModel(graph, classifier.preprocessing.shape, classifier.weights.get_device())
    clone = copy.copy(classifier)
    clone.net = weights
    return clone


def _collect(
    graph: Graph, classifier: Classifier, samples: ImageDataset, classes: int
) -> list[GateStatistics]:
    sites, shapes = require_se_blocks(graph), graph.infer_shapes()
    statistics = [
        GateStatistics(se_block.name, classes, shapes[se_block.gates][1], se_block.range)
        for se_block in sites
    ]
    run = classifier.weights.compile(
        classifier.target, Graph([se_block.gates for se_block in sites], graph.input_shape)
    )
    with create_progress_bar(len(samples), "recording gates") as bar:
        for batch in iterate_sequential_batches(samples, classifier.preprocessing, 32):
            images, labels = samples.objective.get_label_indices(batch.labels)
            for running, gates in zip(statistics, run(batch.inputs)):
                running.add(gates.reshape(len(batch.labels), -1)[images], labels)
            bar.update(len(batch.labels))
    return statistics


def _freeze(graph: Graph, index: int, mean: np.ndarray) -> Graph:
    """The graph with one SE block's gates replaced by constants."""
    graph = graph.copy()
    se_block, shapes = require_se_blocks(graph)[index], graph.infer_shapes()
    constants = parameter(f"{se_block.name}.frozen", mean.reshape(1, *shapes[se_block.gates][1:]))
    features = next(
        node for node in se_block.scale.inputs if skip_reshapes(node, shapes) is se_block.features
    )
    se_block.scale.replace_with(op("broadcast_mul", "", features, constants))
    return graph
