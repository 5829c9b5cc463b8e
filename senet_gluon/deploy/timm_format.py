"""A directory that timm loads, and can go on training on any GPU that PyTorch supports."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy

from senet_gluon.classifier.classifier import Classifier
from senet_gluon.errors import SenetError
from senet_gluon.graph.ir import Graph
from senet_gluon.graph.se_blocks import find_se_blocks
from senet_gluon.graph.tracing import get_parameter_value
from senet_gluon.models.heads import find_feature_node, find_head
from senet_gluon.models.initialization import initialize_network
from senet_gluon.models.registry import get_model, get_model_config
from senet_gluon.models.resnet import ClassificationNetwork, ResNetConfig
from senet_gluon.models.timm_names import ARCHITECTURES, get_timm_parameters
from senet_gluon.models.transfer import DifferentLayersError, copy_weights
from senet_gluon.runtime import mx
from senet_gluon.storage import write_atomically


def write_timm(source: Classifier, directory: Path) -> None:
    architecture, net = _convert_to_timm_architecture(source.weights.get_graph(), len(source.labels))
    tensors = {}
    for name, param in get_timm_parameters(net).items():
        is_gate_weight = ".se" in name and name.endswith("weight")  # timm's are 1x1 convolutions
        tensors[name] = (
            get_parameter_value(param)[:, :, None, None] if is_gate_weight else get_parameter_value(param)
        )
        if name.endswith("running_mean"):
            tensors[name.replace("running_mean", "num_batches_tracked")] = np.zeros((), np.int64)
    preprocessing = source.preprocessing
    config = {
        "architecture": architecture,
        "num_classes": len(source.labels),
        "label_names": source.labels,
        "model_args": {"in_chans": preprocessing.channels},
        "pretrained_cfg": {
            "input_size": preprocessing.shape,
            "mean": [value / 255 for value in preprocessing.mean],
            "std": [value / 255 for value in preprocessing.std],
            "interpolation": preprocessing.interpolation,
            "crop_pct": preprocessing.crop_fraction,
            "crop_mode": "squash" if preprocessing.stretch else "center",
            # timm would try to adapt, and then discard, a stem that isn't for RGB.
            "first_conv": next(iter(tensors)).removesuffix(".weight")
            if preprocessing.channels == 3
            else None,
            "classifier": list(tensors)[-1].removesuffix(".bias"),
        },
        "senet_gluon": {"objective": source.objective.name, "value_range": preprocessing.value_range},
    }
    write_atomically(directory / "model.safetensors", safetensors.numpy.save(tensors))
    write_atomically(directory / "config.json", json.dumps(config, indent=1).encode())


def _convert_to_timm_architecture(graph: Graph, classes: int) -> tuple[str, ClassificationNetwork]:
    """The architecture of timm's that has the graph's layers, with the graph's weights."""
    head = find_head(graph)
    if find_feature_node(head) is not head.inputs[0]:
        raise SenetError(
            "This model's head also reads the gates' squeezes, which timm can't express. To get one that it "
            "can, train with --pretrained --model efficientnet_b0."
        )
    for architecture in _iterate_candidates(graph):
        name, options = ARCHITECTURES[architecture]
        net = get_model(name, classes, graph.input_shape[1], **options)
        initialize_network(net, [mx.cpu()], seed=0)
        try:
            copy_weights(graph, net)
            return architecture, net
        except DifferentLayersError:
            continue
    raise SenetError(
        "timm has no architecture with this model's layers. It has our ResNets, ResNeXts, EfficientNets and "
        "MobileNetV3s for photos, with gates on the branches. Use the ONNX format."
    )


def _iterate_candidates(graph: Graph) -> Iterator[str]:
    """Those with as many units, and with gates if the graph has any."""
    units, has_gates = (
        sum(node.op == "elemwise_add" for node in graph.sort_topologically()),
        bool(find_se_blocks(graph)),
    )
    is_mobile = any(
        node.get("num_group", 1) == node.get("num_filter", 0) > 1 for node in graph.sort_topologically()
    )
    for architecture, (name, _) in ARCHITECTURES.items():
        spec = get_model_config(name)
        if not isinstance(spec, ResNetConfig):
            if is_mobile:
                yield architecture
        elif sum(spec.depths) == units and bool(spec.reduction) == has_gates and not is_mobile:
            yield architecture
