"""The table from MXNet's operators to PyTorch functions, and what a converter may ask of the graph."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from senet_gluon.errors import SenetError
from senet_gluon.graph.ir import Node, Shape

# Takes a tensor for each input of the node. Several outputs are returned as a tuple.
type Operation = Callable[..., Tensor | tuple[Tensor, ...]]


class UnsupportedByTorchError(SenetError):
    def __init__(self, what: str) -> None:
        super().__init__(f"The torch backend doesn't support {what}. Use backend mxnet.")


@dataclass
class LoweringContext:
    shapes: dict[Node, Shape]
    training: bool
    # These operations take uniform noise as their last argument, so that compiled code draws nothing.
    noise_shapes: dict[Node, Shape] = field(default_factory=dict)
    # These operations return the batch mean and the batch variance as their last two outputs.
    updating_norms: list[Node] = field(default_factory=list)


type Converter = Callable[[Node, LoweringContext], Operation]
CONVERTERS: dict[str, Converter] = {}


def register_converter(*operators: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register
