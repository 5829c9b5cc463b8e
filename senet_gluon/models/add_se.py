"""Adding gates to a network that has none, without changing its outputs."""

from collections.abc import Sequence
from functools import partial

from senet_gluon.blocks import Attention
from senet_gluon.blocks.attention import GateFactory
from senet_gluon.environment import log
from senet_gluon.errors import SenetError, format_list
from senet_gluon.graph.ir import VARIABLE, Shape
from senet_gluon.graph.se_blocks import find_se_blocks, get_weights
from senet_gluon.graph.trace_verification import is_mode_independent
from senet_gluon.graph.tracing import (
    Example,
    assign_parameter,
    get_example_shapes,
    get_named_parameters,
    is_initialized,
    iterate_children,
    remove_loss_layer,
    run_deferred_initialization,
    trace,
    trace_calls,
    trace_structure,
)
from senet_gluon.models.identity_initialization import compute_identity_parameters
from senet_gluon.models.injection import AddedGate, GateInjector, clear_cached_graphs, clone_block
from senet_gluon.models.insertion_points import InsertionPoint, InsertionPointFinder, Placement
from senet_gluon.runtime import Context, gluon, mx


def add_se(
    net: gluon.HybridBlock,
    example: Example,
    reduction: int = 16,
    after: str | Sequence[str] | None = None,
    *,
    placement: Placement = "branch",
    gate: GateFactory | None = None,
) -> gluon.HybridBlock:
    """A copy of `net`, of the same class, with gates. It gives the same outputs until it is trained.

    Gates go in each residual unit, at `placement`, or if there is none, after each stage. `after` names
    other insertion points: child blocks by path, such as "features.4", or operators of an imported symbol.
    """
    shapes, net = get_example_shapes(example), remove_loss_layer(net)
    run_deferred_initialization(net, *shapes)
    clone = clone_block(net)
    with mx.autograd.pause():
        graph, calls = trace_calls(clone, *shapes)
    finder = InsertionPointFinder(graph)
    names = [after] if isinstance(after, str) else after
    points = (
        finder.find_points(placement)
        if names is None
        else [_find_named_insertion_point(finder, clone, name) for name in names]
    )
    if not points:
        raise SenetError("add_se found no convolution with a feature map to put a gate after.")
    new_points = [point for point in dict.fromkeys(points) if not finder.has_gate(point)]
    if len(new_points) < len(points):
        log.info("Left %d insertion points that have a gate already.", len(points) - len(new_points))

    params = [param for param in get_named_parameters(net).values() if is_initialized(param)]
    contexts = params[0].list_ctx() if params else [mx.cpu()]
    factory, injector = gate or partial(Attention, reduction=reduction), GateInjector(clone, graph, calls)
    added = [
        point
        for point in new_points
        if injector.insert_gate(
            point, partial(_create_identity_gate, factory, finder.shapes[point.node], contexts)
        )
    ]
    _report(added, [point for point in new_points if point not in added], is_required=names is not None)
    clear_cached_graphs(clone)
    if _can_be_hybridized(clone, shapes):
        clone.hybridize()
    return clone


def _report(added: list[InsertionPoint], unsupported_points: list[InsertionPoint], is_required: bool) -> None:
    if unsupported_points:
        where = format_list([point.node.name for point in unsupported_points])
        problem = f"No gate can go after {where}: that is within a block's code, or in one used twice."
        if is_required or not added:
            raise SenetError(f"{problem} Name child blocks with after=, or write the gate into that code.")
        log.warning("%s", problem)
    if added:
        log.info("Added %d gates, after: %s", len(added), ", ".join(point.node.name for point in added))


def _can_be_hybridized(net: gluon.Block, shapes: Sequence[Shape]) -> bool:
    """Not if that would freeze a choice between training and inference, or give PReLU a wrong gradient."""
    if not isinstance(net, gluon.HybridBlock) or net._active:
        return False

    has_prelu = any(
        node.get("act_type") == "prelu" for node in trace_structure(net, *shapes).sort_topologically()
    )
    return not has_prelu and is_mode_independent(net, *shapes)


def _find_named_insertion_point(finder: InsertionPointFinder, net: gluon.Block, name: str) -> InsertionPoint:
    """The operator of that name, or the last operator of the child block with that path or name."""
    path = next((path for path, block in iterate_children(net) if block.name == name), name)
    operators, shapes = (
        [node for node in finder.graph.sort_topologically() if node.op != VARIABLE],
        finder.shapes,
    )
    matches = [node for node in operators if name in (node.name, f"{node.name}_output")]
    matches = matches or [node for node in operators if node.name.startswith(f"{path}.")]
    if not matches:
        known = [node.name for node in operators if len(shapes[node]) > 2]
        raise SenetError(f"The network has no block or operator {name!r}. It has: {format_list(known, 20)}.")
    if len(shapes[matches[-1]]) < 3:
        raise SenetError(f"A gate needs a map, such as NCHW, but {name} gives shape {shapes[matches[-1]]}.")
    return InsertionPoint(matches[-1])


def _create_identity_gate(
    factory: GateFactory, shape: Shape, contexts: list[Context], prefix: str
) -> AddedGate:
    """A gate with a constant output, and a `factor` that makes the product the identity."""
    gate = AddedGate(factory, shape[1], len(shape), prefix)
    gate.initialize(mx.init.Xavier(), contexts)
    graph = trace(gate, (2, shape[1], *[3] * (len(shape) - 2)))
    se_blocks = find_se_blocks(graph)
    if len(se_blocks) != 1:
        raise SenetError("A gate must compute its (N, C) values from a global average or maximum of the map.")
    values, level = compute_identity_parameters(graph, se_blocks[0])
    for layer in se_blocks[0].weighted_layers[:-1]:
        if layer.op in ("FullyConnected", "Convolution"):  # so that few ReLUs start dead
            values |= {bias.name: bias.array + 0.1 for bias in get_weights(layer)[1:]}
    params = get_named_parameters(gate)
    for name, value in values.items():
        assign_parameter(params[name], value)
    gate.factor = 1 / level
    return gate
