"""From the options to an initialized network with its head, gates, preprocessing and labels."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from senet_gluon.classifier.classifier import Classifier
from senet_gluon.classifier.loading import as_classifier
from senet_gluon.classifier.outputs import are_probabilities
from senet_gluon.data.preprocessing import Preprocessing
from senet_gluon.data.splits import DatasetSplits
from senet_gluon.environment import log
from senet_gluon.equivalence import generate_random_inputs
from senet_gluon.errors import SenetError, format_list, get_error_summary
from senet_gluon.graph.head import find_output_node
from senet_gluon.graph.ir import Graph
from senet_gluon.graph.se_blocks import find_se_blocks
from senet_gluon.graph.tracing import (
    NotHybridizableError,
    remove_loss_layer,
    run_deferred_initialization,
    trace_structure,
)
from senet_gluon.models import registry
from senet_gluon.models.factory import GLUONCV, GateOptions, build
from senet_gluon.models.heads import adapt_stem, extend_head, replace_head
from senet_gluon.models.initialization import initialize_network, reseed
from senet_gluon.models.injection import clone_block
from senet_gluon.models.transfer import copy_weights
from senet_gluon.runtime import Context, NDArray, gluon, mx
from senet_gluon.training.config import TrainingConfig
from senet_gluon.training.options import TrainingOptions
from senet_gluon.training.preprocessing_selection import (
    Size,
    adapt_preprocessing,
    choose_preprocessing,
    compute_size,
    infer_preprocessing,
    infer_tensor_preprocessing,
    is_small,
)

# What is trained of a starting model: the head; the layers that the network's cost allows; or all layers.
type Transfer = Literal["head", "auto", "all"]

DEFAULT_CHECKPOINT = "timm/efficientnet_b0.ra_in1k"
_CHECKPOINTS = {
    "efficientnet_b0": DEFAULT_CHECKPOINT,
    "mobilenetv3_small": "timm/mobilenetv3_small_100.lamb_in1k",
    "mobilenetv3_large": "timm/mobilenetv3_large_100.ra_in1k",
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
}
DEFAULT_CHECKPOINT_SIDE = 192  # with the squeezes as features, this is more accurate than 224 without
_LARGE_DATASET_SAMPLE_COUNT = 20_000
_MAX_SHORT_SIGNAL_LENGTH = 256


@dataclass
class PreparedModel:
    net: gluon.Block
    preprocessing: Preprocessing
    labels: list[str] | None = None  # the starting model's, if it keeps its head
    transfer: Transfer | None = None
    has_new_head: bool = False
    kept_classes: list[int] = field(default_factory=list)  # the new head's rows that are the starting model's
    default_model: str = ""
    graph: Graph | None = None  # None if the network can't be traced
    class_count: int = 0
    ends_in_softmax: bool = False


def select_checkpoint(model: object) -> str:
    if model is None:
        return DEFAULT_CHECKPOINT
    if isinstance(model, str) and (name := model.removeprefix("se_")) in _CHECKPOINTS:
        return _CHECKPOINTS[name]
    raise SenetError(f"--pretrained has weights for: {', '.join(_CHECKPOINTS)}. For others, give --weights.")


def load_starting_model(options: TrainingOptions) -> Classifier | None:
    """Also validates the model's name, before the data is scanned."""
    model, weights = options.get("model"), options.get("weights")
    if isinstance(model, str) and not model.startswith(GLUONCV):
        registry.get_model_config(model)
    if weights is None and options.get("downloads_weights"):
        weights = select_checkpoint(model)
        log.info("Starting from %s, which is downloaded once from huggingface.co.", weights)
    if weights is None and options.get("quick"):
        raise SenetError("--quick fits a head on a trained network, so add --pretrained or --weights.")
    return None if weights is None else as_classifier(weights)


def get_gate_options(options: TrainingOptions) -> GateOptions:
    gates = options.get("gates") or GateOptions()
    return replace(gates, reduction=options.get("reduction", gates.reduction))


def prepare_model(
    options: TrainingOptions,
    start: Classifier | None,
    data: DatasetSplits,
    contexts: list[Context],
    stored: TrainingConfig | None,
) -> PreparedModel:
    seed, model, size = options.get("seed") or 0, options.get("model"), options.get("size")
    preprocessing, gates = options.get("preprocessing"), get_gate_options(options)
    if size and (preprocessing or (data.train.tensors and not isinstance(data.train.store, list))):
        raise SenetError(f"size={size} can't be applied: preprocessing= or the tensors set the input size.")
    if stored and not size:
        preprocessing = preprocessing or stored.preprocessing
    reseed(seed)
    if start:
        prepared = _prepare_from_weights(options, start, data, seed, bool(stored and stored.new_head))
    elif isinstance(model, gluon.Block):
        net = remove_loss_layer(model)
        inferred = preprocessing or (
            choose_preprocessing(data.statistics, size)
            if size and not data.train.tensors
            else infer_preprocessing(net, data, size=size)
        )
        prepared = PreparedModel(net, inferred)
    else:  # a resumed run keeps its model, even if the default has changed
        name = str(model or (stored and stored.default_model) or _select_default_model(data, size))
        prepared = _build_named_model(name, gates, data, size, preprocessing, seed)
    if stored and size:
        preprocessing = replace(
            stored.preprocessing, height=prepared.preprocessing.height, width=prepared.preprocessing.width
        )
    preprocessing = preprocessing or prepared.preprocessing
    value_range = (
        preprocessing.value_range or (stored.preprocessing if stored else data.statistics).value_range
    )
    prepared.preprocessing = replace(preprocessing, value_range=value_range)
    if data.train.tensors:
        preprocessing.check_tensors(data.train.sample_tensors())

    shape = (1, *preprocessing.shape)
    has_gates = bool(gates.chosen and find_se_blocks(trace_structure(prepared.net, shape)))
    if has_gates and not prepared.default_model and not isinstance(model, str):
        raise SenetError(
            f"The network has gates already, so {format_list([*gates.chosen])} can't be applied."
        )
    if options.get("with_se") or (gates.chosen and not has_gates):
        initialize_network(prepared.net, [mx.cpu()], seed)
        prepared.net = gates.add_gates(prepared.net, mx.nd.zeros(shape))
    reseed(seed)
    initialize_network(prepared.net, contexts, seed)
    _inspect_network(prepared, data, contexts[0])
    return prepared


def _select_default_model(data: DatasetSplits, size: Size | None) -> str:
    if data.statistics.tensors and len(data.statistics.tensors.shape) != 3:
        is_long = len(data.statistics.tensors.shape) == 2 and data.statistics.width > _MAX_SHORT_SIGNAL_LENGTH
        return registry.FEW_PHOTOS_DEFAULT if is_long else registry.SMALL_DEFAULT
    if is_small(choose_preprocessing(data.statistics, size)):
        return registry.SMALL_COLOR_DEFAULT if data.statistics.color else registry.SMALL_DEFAULT
    is_large = len(data.train) >= _LARGE_DATASET_SAMPLE_COUNT
    return registry.LARGE_DEFAULT if is_large else registry.FEW_PHOTOS_DEFAULT


def _build_named_model(
    name: str,
    gates: GateOptions,
    data: DatasetSplits,
    size: Size | None,
    given: Preprocessing | None,
    seed: int,
) -> PreparedModel:
    if not data.statistics.small and not data.train.tensors and len(data.train) < _LARGE_DATASET_SAMPLE_COUNT:
        log.info("With so few photos, --pretrained is likely to be far quicker and more accurate.")
    channels = 3 if name.startswith(GLUONCV) else None  # GluonCV's networks may require RGB
    if (
        size is None
        and not data.statistics.small
        and not channels
        and not data.train.tensors
        and registry.is_for_small_images(name)
    ):
        size = compute_size(data.statistics, 32)
    preprocessing = given or (
        infer_tensor_preprocessing(data, size, standardizes=True)
        if data.train.tensors
        else choose_preprocessing(data.statistics, size, channels)
    )
    net = build(name, len(data.labels), preprocessing.channels, gates, preprocessing.spatial_dims)
    initialize_network(net, [mx.cpu()], seed)
    if (
        size is None and channels and not given and not data.train.tensors
    ):  # some of GluonCV's end in a pool of a fixed size
        preprocessing = infer_preprocessing(net, data, channels)
    log.info("Model: %s, on %s inputs.", name, "x".join(map(str, preprocessing.shape)))
    return PreparedModel(net, preprocessing, default_model=name)


def adopt_starting_classes(data: DatasetSplits, start: Classifier) -> DatasetSplits:
    """A few new images may lack some of a model's classes, which it must not lose."""
    names = set(data.source_splits["train"].class_names or ())
    is_subset = names <= set(start.labels) and len(names) > len(start.labels) / 2
    if not is_subset or data.objective is not start.objective or data.labels == start.labels:
        return data
    splits = {
        name: split.remap_labels(start.labels, "The model", data.objective)
        for name, split in data.source_splits.items()
    }
    return replace(data, source_splits=splits, labels=start.labels)


def _has_same_classes(start: Classifier, data: DatasetSplits) -> bool:
    """Unnamed labels are indices of the model's classes, if they cover more than half of them."""
    if data.objective.name != start.objective.name:
        return False
    if data.train.class_names is not None:
        return data.labels == start.labels
    if data.has_fixed_classes:
        return len(data.labels) == len(start.labels)
    return len(start.labels) / 2 < len(data.labels) <= len(start.labels)


def _prepare_from_weights(
    options: TrainingOptions, start: Classifier, data: DatasetSplits, seed: int, forces_new_head: bool
) -> PreparedModel:
    model, size, net, added_gate_count = options.get("model"), options.get("size"), start.net, 0
    if not data.train.tensors and data.statistics.color != (start.preprocessing.channels == 3):
        log.info("The images are converted to %s for its stem.", "gray" if data.statistics.color else "color")
    if model is not None:
        gates, channels = get_gate_options(options), start.preprocessing.channels
        net = (
            build(model, len(start.labels), channels, gates, start.preprocessing.spatial_dims)
            if isinstance(model, str)
            else model
        )
        initialize_network(net, [mx.cpu()], seed)
        added_gate_count = copy_weights(start.weights.get_graph(), net)
    transfer: Transfer | None = "head" if options.get("quick") else None
    shape, tensors = (1, *start.preprocessing.shape), data.statistics.tensors
    has_other_bands = bool(tensors and len(tensors.shape) == 3 and tensors.shape[0] != shape[1])
    if _has_same_classes(start, data) and not forces_new_head and not has_other_bands:
        log.info("Keeping the head, with its classes: %s.", format_list(start.labels))
        preprocessing = adapt_preprocessing(start, data.statistics, size) if size else start.preprocessing
        net = net if options["trains_in_place"] else clone_block(net)
        transfer = transfer or ("all" if added_gate_count or options.get("with_se") else "auto")
        return PreparedModel(net, preprocessing, start.labels, transfer)

    is_default = bool(options.get("downloads_weights")) and model is None and "weights" not in options
    kept_classes = [] if has_other_bands else _find_kept_classes(start, data)
    if kept_classes:
        preprocessing = adapt_preprocessing(start, data.statistics, size) if size else start.preprocessing
        net = extend_head(net, shape, len(data.labels), kept_classes)
        log.info("Adding the classes %s.", format_list(sorted(set(data.labels) - set(start.labels))))
    else:
        if tensors and (has_other_bands or not start.preprocessing.takes_images):
            preprocessing = infer_tensor_preprocessing(data, size, standardizes=True)
        else:
            size = (data.statistics.height, data.statistics.width) if tensors else size
            preprocessing = adapt_preprocessing(
                start, data.statistics, size, DEFAULT_CHECKPOINT_SIDE if is_default else None
            )
        log.info(
            "New: the head, with %d outputs, on %s inputs.",
            len(data.labels),
            "x".join(map(str, preprocessing.shape)),
        )
        net = replace_head(net, shape, len(data.labels), read_squeezes=is_default)
    if has_other_bands:
        net = adapt_stem(net, shape, preprocessing.channels)
    transfer = transfer or (
        "all" if added_gate_count or options.get("with_se") or has_other_bands else "auto"
    )
    return PreparedModel(net, preprocessing, None, transfer, True, kept_classes)


def _find_kept_classes(start: Classifier, data: DatasetSplits) -> list[int]:
    """The index of each of the model's classes among the data's, if the data has all of them and more."""
    if not data.objective.has_classes or data.objective is not start.objective:
        return []
    if len(data.labels) == 1:
        raise SenetError(
            f"The data has only the class {data.labels[0]!r}. To add a class, also give images of the "
            f"model's "
            f"classes, {format_list(start.labels)}, about as many of each."
        )
    indices = {label: index for index, label in enumerate(data.labels)}
    return (
        [indices[label] for label in start.labels]
        if data.has_fixed_classes and set(start.labels) < indices.keys()
        else []
    )


def _inspect_network(model: PreparedModel, data: DatasetSplits, context: Context) -> None:
    """Run the network on random inputs, check that its outputs suit the data, and trace it."""
    shape = (1, *model.preprocessing.shape)
    run_deferred_initialization(model.net, shape)
    try:
        outputs = [model.net(mx.nd.array(inputs, context)) for inputs in generate_random_inputs(shape)]
    except mx.MXNetError as error:
        raise SenetError(
            f"The network can't take input of shape {shape}: {get_error_summary(error)}"
        ) from error
    if not isinstance(outputs[0], NDArray) or outputs[0].size != outputs[0].shape[1]:
        raise SenetError("The network must return one array of logits, of shape (N, classes).")
    model.class_count = count = outputs[0].size
    model.ends_in_softmax = are_probabilities(np.stack([output.asnumpy().ravel() for output in outputs]))
    if len(data.labels) > count or (data.has_fixed_classes and len(data.labels) < count):
        found = (
            f"{len(data.labels)} {'classes' if data.objective.has_classes else 'targets'}"
            if data.has_fixed_classes
            else f"label {len(data.labels) - 1}, which is out of range"
        )
        raise SenetError(
            f"The network has {count} outputs, but the data has {found}. Build it with "
            f"classes={len(data.labels)}."
        )
    if count < 2 and data.objective.has_classes:
        raise SenetError(f"The data has one class, {data.labels[0]!r}, and training needs at least two.")
    try:
        model.graph = trace_structure(model.net, shape)
    except NotHybridizableError:
        return
    last = find_output_node(model.graph)
    if (kind := last.get("act_type", last.op)) in data.objective.unsupported_output_operators:
        raise SenetError(f"The network ends in a {kind}. Remove it: training needs the logits.")
