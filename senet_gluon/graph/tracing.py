"""From a Gluon block to a `Graph`, and back."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from types import ModuleType

import numpy as np
from mxnet.gluon.block import _flatten

from senet_gluon.errors import SenetError, get_error_summary
from senet_gluon.graph.ir import VARIABLE, Graph, Nesting, Node, Shape, name_inputs, op
from senet_gluon.graph.operators import BROADCASTING
from senet_gluon.graph.se_blocks import merge_consecutive_means
from senet_gluon.runtime import Context, NDArray, Tensor, gluon, mx

type Example = NDArray | tuple[NDArray, ...]


class NotHybridizableError(SenetError):
    pass


def get_named_parameters(net: gluon.Block) -> dict[str, gluon.Parameter]:
    """Each parameter once, by its path in the block. Gluon's generated names vary between processes."""
    paths = {param.name: path for path, param in net._collect_params_with_prefix().items()}
    return {paths.get(name, name): param for name, param in net.collect_params().items()}


def is_initialized(param: gluon.Parameter) -> bool:
    """True also while the value waits for a first batch to give its shape."""
    return param._data is not None or bool(param._deferred_init)


def get_parameter_value(param: gluon.Parameter) -> np.ndarray:
    return param.list_data()[0].asnumpy()


def get_parameter_values(net: gluon.Block) -> dict[str, np.ndarray]:
    mx.nd.waitall()  # a backward pass may still be writing BatchNorm's statistics
    return {name: get_parameter_value(param) for name, param in get_named_parameters(net).items()}


def overwrite(target: NDArray, values: np.ndarray) -> None:
    """NumPy can't be written straight into an array that oneDNN has rearranged."""
    source = mx.nd.array(values, dtype=values.dtype)
    if source.ndim in (3, 5):  # nor can `copyto` write into such a filter of a 1D or 3D convolution
        mx.nd.slice_axis(source.as_in_context(target.context), axis=0, begin=0, end=None, out=target)
    else:
        source.copyto(target)


def assign_parameter(param: gluon.Parameter, values: np.ndarray) -> None:
    for copy in param.list_data():
        overwrite(copy, values)


def get_context(net: gluon.Block) -> Context | None:
    """The first device that holds the block's weights."""
    return next((p.list_ctx()[0] for p in net.collect_params().values() if is_initialized(p)), None)


def iterate_children(block: gluon.Block, path: str = "") -> Iterator[tuple[str, gluon.Block]]:
    for name, child in block._children.items():
        yield f"{path}{name}", child
        yield from iterate_children(child, f"{path}{name}.")


@dataclass(frozen=True)
class Call:
    """One call of a child block, by the nodes of the traced graph."""

    path: str
    block: gluon.Block
    input_node: Node | None  # as its first argument
    output_node: Node | None


def _trace_symbol(
    net: gluon.Block, inputs: int, calls: list[tuple[str, gluon.Block, object, object]]
) -> tuple[mx.sym.Symbol, Nesting]:
    """Call the block on a symbol, marking each operator with the child block that made it."""
    for param in net.collect_params().values():
        param.var()  # cached by Gluon, so it must be made outside our scopes
    with mx.AttrScope(), ExitStack() as hooks:
        for path, block in {id(block): (path, block) for path, block in iterate_children(net)}.values():
            scope = mx.AttrScope(__block__=path)

            def leave(
                block: gluon.Block,
                taken: tuple[object, ...],
                output: object,
                path: str = path,
                scope: mx.AttrScope = scope,
            ) -> None:
                scope.__exit__(None, None, None)
                calls.append((path, block, taken[0] if taken else None, output))

            hooks.enter_context(block.register_forward_pre_hook(lambda *_, scope=scope: scope.__enter__()))
            hooks.enter_context(block.register_forward_hook(leave))
        try:
            outputs, nesting = _flatten(net(*map(mx.sym.var, name_inputs(range(inputs)))), "output")
            return mx.sym.Group([output for output in outputs if output is not None]), nesting
        except Exception as error:  # the user's forward code can raise anything
            raise NotHybridizableError(
                f"{type(net).__name__} can't be hybridized with {inputs} input(s): "
                f"{get_error_summary(error)}. "
                "It must be a HybridBlock that uses only F's operators, and no .shape."
            ) from error


def trace_structure(net: gluon.Block, *shapes: Shape) -> Graph:
    """The block's graph without parameter values. Nodes are named by their paths in the block."""
    symbol, nesting = _trace_symbol(net, len(shapes), [])
    return _assign_names(
        Graph(Graph.from_symbol(symbol, {}, ()).outputs, shapes[0], shapes[1:], nesting), net
    )


def trace_calls(net: gluon.Block, *shapes: Shape) -> tuple[Graph, list[Call]]:
    """The same graph, and the input and output node of each child block, inner blocks first."""
    raw: list[tuple[str, gluon.Block, object, object]] = []
    symbol, nesting = _trace_symbol(net, len(shapes), raw)
    ends = [
        end for *_, input_node, output_node in raw for end in (input_node, output_node) if _is_one_symbol(end)
    ]
    outputs = Graph.from_symbol(mx.sym.Group([symbol, *ends]), {}, ()).outputs
    nodes = iter(outputs[len(symbol) :])
    calls = [
        Call(path, block, *(next(nodes) if _is_one_symbol(end) else None for end in pair))
        for path, block, *pair in raw
    ]
    return _assign_names(Graph(outputs[: len(symbol)], shapes[0], shapes[1:], nesting), net), calls


def nest_outputs(outputs: list[Tensor], nesting: Nesting) -> Tensor:
    """Flat outputs in the lists that the block gave them in."""
    if nesting == 0:
        return outputs if len(outputs) > 1 else outputs[0]
    remaining = iter(outputs)

    def build(part: Nesting) -> Tensor:
        if isinstance(part, list):
            return [build(each) for each in part]
        return None if part < 0 else [next(remaining) for _ in range(part)] if part else next(remaining)

    return build(nesting)


def flatten_outputs(outputs: Tensor) -> list[Tensor]:
    return [output for output in _flatten(outputs, "output")[0] if output is not None]


def _is_one_symbol(value: object) -> bool:
    return isinstance(value, mx.sym.Symbol) and len(value) == 1


def _assign_names(graph: Graph, net: gluon.Block) -> Graph:
    params = {param.name: (path, param) for path, param in get_named_parameters(net).items()}
    for node in graph.sort_topologically():
        block = node.attrs.pop("__block__", None)
        node.attrs.pop("__profiler_scope__", None)
        if node.op == VARIABLE and node.name in params:
            node.name, param = params[node.name]
            node.attrs.update(
                __grad_req__=param.grad_req,
                __lr_mult__=str(param.lr_mult),
                __wd_mult__=str(param.wd_mult),
            )
            if param._data:  # Gluon's cached variable may date from before the shape was known
                node.attrs["__shape__"] = str(param.shape)
        elif node.op == VARIABLE and not node.is_data:
            raise NotHybridizableError(f"The network has an input {node.name!r} that the example lacks.")
        elif block and not node.is_data:
            node.name = f"{block}.{node.op.lower().removeprefix('_contrib').lstrip('_')}"
    graph.assign_unique_names()
    if not isinstance(net, GraphBlock):
        _broadcast_where_needed(graph)
    merge_consecutive_means(graph)
    return graph


def _broadcast_where_needed(graph: Graph) -> None:
    """Python's +, -, * and / broadcast on arrays, but on symbols they need equal shapes."""
    try:
        graph.infer_shapes()
    except SenetError:
        strict = {node: node.op for node in graph.sort_topologically() if node.op in BROADCASTING}
        for node, kind in strict.items():
            node.op = BROADCASTING[kind]
        shapes = graph.infer_shapes()
        for node, kind in strict.items():
            if shapes[node.inputs[0]] == shapes[node.inputs[1]]:
                node.op = kind


def remove_loss_layer(net: gluon.Block) -> gluon.Block:
    """A Module's symbol ends in `SoftmaxOutput`, which wants labels. Other networks come back as they are."""
    if not isinstance(net, gluon.SymbolBlock):
        return net
    graph = Graph.from_symbol(net._cached_graph[1], {}, ())
    losses = [node for node in graph.sort_topologically() if node.op == "SoftmaxOutput"]
    if not losses:
        return net
    for loss in losses:
        scores = loss.inputs[0]
        if not (loss.get("multi_output") or loss.get("preserve_shape")):
            scores = op("Flatten", f"{loss.name}.flatten", scores)
        loss.replace_with(op("softmax", "", scores, axis=-1 if loss.get("preserve_shape") else 1))
    symbol = graph.to_symbol()
    inputs = [variable for variable in net._cached_graph[0] if variable.name in symbol.list_inputs()]
    shared = gluon.ParameterDict()
    shared.update({name: p for name, p in net.collect_params().items() if name in symbol.list_inputs()})
    return gluon.SymbolBlock(symbol, inputs, shared)


def run_deferred_initialization(net: gluon.Block, *shapes: Shape) -> None:
    """Initialize the parameters whose shapes are inferred from the first input."""
    params = get_named_parameters(net).values()
    if not all(map(is_initialized, params)):
        raise SenetError("The network has no weights yet. Call net.initialize() or load some first.")
    waiting = [param for param in params if param._data is None]
    if waiting:
        try:
            with mx.autograd.pause():
                net(*(mx.nd.zeros(shape, ctx=waiting[0].list_ctx()[0]) for shape in shapes))
            mx.nd.waitall()
        except (mx.MXNetError, ValueError) as error:
            raise SenetError(
                f"The network can't take input of shape {shapes[0]}: {get_error_summary(error)}"
            ) from error


def trace(net: gluon.Block, *shapes: Shape) -> Graph:
    """The block's graph with a copy of its present weights."""
    run_deferred_initialization(net, *shapes)
    return attach_values(trace_structure(net, *shapes), net)


def attach_values(graph: Graph, net: gluon.Block) -> Graph:
    values = get_parameter_values(net)
    for node in graph.sort_topologically():
        if node.op == VARIABLE and not node.is_data:
            node.value = values[node.name]
    return graph


def get_example_arrays(example: Example | None) -> tuple[NDArray, ...]:
    arrays = tuple(example) if isinstance(example, tuple | list) else (example,)
    if (
        not arrays
        or not all(isinstance(array, NDArray) and array.size for array in arrays)
        or arrays[0].ndim < 2
    ):
        raise SenetError(
            "Pass a batch as an NDArray, such as mx.nd.zeros((1, 3, 224, 224)), or a tuple of them."
        )
    return arrays


def get_example_shapes(example: Example | None) -> tuple[Shape, ...]:
    return tuple(array.shape for array in get_example_arrays(example))


class GraphBlock(gluon.HybridBlock):
    """A graph as a Gluon block with its own Parameters, which are saved under the graph's names."""

    def __init__(
        self,
        graph: Graph,
        ctx: Context | list[Context] | None = None,
        shared: Mapping[str, gluon.Parameter] | None = None,
    ) -> None:
        """With `shared`, it runs on those Parameters instead."""
        super().__init__()
        graph = graph.copy()  # for its unique names
        self._symbol, self._nesting = graph.to_symbol(), graph.nesting
        statistics = set(self._symbol.list_auxiliary_states())
        for node in graph.sort_topologically():
            if node.value is None:
                continue
            if shared:
                self._reg_params[node.name] = shared[node.name]
                self.params.update({shared[node.name].name: shared[node.name]})
                continue
            param = self.params.get(
                node.name,
                shape=node.value.shape,
                dtype=node.value.dtype,
                grad_req="null" if node.name in statistics else node.get("__grad_req__", "write"),
                lr_mult=node.get("__lr_mult__", 1.0),
                wd_mult=node.get("__wd_mult__", 1.0),
                # Other initializers may be classes that only the process that saved the graph had.
                init=node.get("__init__") if node.get("__init__") in ("zeros", "ones") else None,
            )
            param._load_init(mx.nd.array(node.value, dtype=node.value.dtype), ctx or mx.cpu())
            self._reg_params[node.name] = param
        self.hybridize()

    def hybridize(self, active: bool = True, **kwargs: object) -> None:
        super().hybridize(True, **kwargs)  # a graph has no imperative form

    def hybrid_forward(self, F: ModuleType, *inputs: Tensor, **params: Tensor) -> Tensor:
        return nest_outputs(list(self._symbol(**name_inputs(inputs), **params)), self._nesting)
