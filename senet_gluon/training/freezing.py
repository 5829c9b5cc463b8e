"""Parameter freezing."""

import fnmatch
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from senet_gluon.errors import SenetError, format_list
from senet_gluon.graph.ir import Graph
from senet_gluon.graph.se_blocks import find_se_blocks, get_weights
from senet_gluon.graph.splitting import find_early_parameters
from senet_gluon.graph.tracing import get_named_parameters, iterate_children
from senet_gluon.models.heads import find_feature_node, find_head
from senet_gluon.models.injection import clear_cached_graphs
from senet_gluon.runtime import gluon, nn

_PRESETS = ("early", "backbone", "all-but-gates")


def find_gate_parameters(graph: Graph) -> frozenset[str]:
    layers = (layer for se_block in find_se_blocks(graph) for layer in se_block.layers)
    return frozenset(weight.name for layer in layers for weight in get_weights(layer))


def find_frozen_parameters(net: gluon.Block, graph: Graph | None, patterns: Sequence[str]) -> frozenset[str]:
    """A pattern is a child block's path, which may have wildcards, or one of the words."""
    names, frozen = list(get_named_parameters(net)), set()
    for pattern in patterns:
        if pattern == "none":
            continue
        if pattern in _PRESETS and graph is not None:
            frozen |= _resolve_preset(pattern, graph, names)
        elif matches := {
            n for n in names for form in (pattern, f"{pattern}.*") if fnmatch.fnmatchcase(n, form)
        }:
            frozen |= matches
        else:
            blocks = list(dict.fromkeys(".".join(name.split(".")[:2]) for name in names))
            raise SenetError(
                f"freeze={pattern!r} matches no parameter. Give none, {', '.join(_PRESETS)}, or a path "
                f"such as "
                f"{format_list(blocks)}."
            )
    return frozenset(frozen)


def _resolve_preset(word: str, graph: Graph, names: list[str]) -> set[str]:
    head = find_head(graph)
    if word == "early":
        # oneDNN has no fast kernel for a 5x5 depthwise filter's gradient, and they hold few of the weights.
        depthwise = [
            node
            for node in graph.sort_topologically()
            if node.get("num_group", 1) == node.get("num_filter", 0) > 1
        ]
        return find_early_parameters(graph, find_feature_node(head)) | {
            node.inputs[1].name for node in depthwise
        }
    trained = {weight.name for weight in get_weights(head)}
    return set(names) - trained - (find_gate_parameters(graph) if word == "all-but-gates" else set())


@contextmanager
def freeze_parameters(
    net: gluon.Block, names: Collection[str], statistics: Collection[str]
) -> Iterator[None]:
    """For the length of a run. `statistics` are the running means that stop following the batches."""
    params = get_named_parameters(net)
    requests = {params[name]: params[name].grad_req for name in names}
    means = {params[name] for name in statistics}
    blocks = [block for _, block in iterate_children(net) if isinstance(block, nn.BatchNorm)]
    norms = {block: block._kwargs["use_global_stats"] for block in blocks if block.running_mean in means}

    def apply(requests: dict[gluon.Parameter, str], norms: dict[nn.BatchNorm, bool]) -> None:
        for param, request in requests.items():
            param.grad_req = request
        for block, uses_statistics in norms.items():
            block._kwargs["use_global_stats"] = uses_statistics
        if requests or norms:
            clear_cached_graphs(net)

    apply(dict.fromkeys(requests, "null"), dict.fromkeys(norms, True))
    try:
        yield
    finally:
        apply(requests, norms)
