"""What a training backend is created from: Gluon objects, whichever library runs the step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from senet_gluon.backends.process_group import ProcessGroup
from senet_gluon.equivalence import Precision
from senet_gluon.errors import SenetError
from senet_gluon.graph.ir import Shape
from senet_gluon.graph.tracing import get_named_parameters
from senet_gluon.objective import Objective
from senet_gluon.runtime import Context, NDArray, gluon, mx

type Loss = Callable[..., NDArray]


@dataclass(frozen=True)
class TrainingTask:
    net: gluon.Block
    forward: gluon.Block  # `net`, or its trainable subgraph on the same Parameters
    input_shape: Shape  # of `forward`, for a whole batch over all ranks
    class_count: int
    ends_in_softmax: bool
    objective: Objective
    custom_loss: Loss | None
    optimizer: mx.optimizer.Optimizer
    contexts: list[Context]
    process_group: ProcessGroup
    seed: int
    precision: Precision
    accelerate: bool
    loss_weight_width: int = 0  # columns of a batch's `loss_weights`, if it has any
    deterministic: bool = False
    compile: bool | Literal["auto"] = "auto"
    steps_per_shape: float = 0  # from which `compile="auto"` decides

    def create_loss(self) -> Loss:
        if self.custom_loss is not None:
            return self.custom_loss
        name, options = self.objective.gluon_loss
        loss = getattr(gluon.loss, name)(**options, weight=self.objective.get_loss_scale(self.class_count))
        loss.hybridize()
        return loss


def takes_class_indices(loss: Loss | None) -> bool:
    """A plain function does, and Gluon's cross-entropy unless it has `sparse_label=False`."""
    return loss is not None and bool(getattr(loss, "_sparse_label", not isinstance(loss, gluon.loss.Loss)))


def partition_parameters(net: gluon.Block) -> tuple[dict[str, gluon.Parameter], dict[str, gluon.Parameter]]:
    """The trainable parameters, and the rest: frozen ones and BatchNorm's statistics."""
    parameters = get_named_parameters(net)
    trainable = {name: parameter for name, parameter in parameters.items() if parameter.grad_req != "null"}
    if not trainable:
        raise SenetError("Every parameter is frozen, so there is nothing to train.")
    return trainable, {name: parameter for name, parameter in parameters.items() if name not in trainable}
