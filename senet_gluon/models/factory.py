"""A network from the names and options that the command line takes."""

from dataclasses import asdict, dataclass
from functools import partial

from senet_gluon.blocks import ECA, Attention
from senet_gluon.blocks.attention import Excitation, Squeeze
from senet_gluon.errors import SenetError, format_list
from senet_gluon.models.add_se import add_se
from senet_gluon.models.gluoncv_zoo import create_gluoncv_classifier
from senet_gluon.models.insertion_points import Placement
from senet_gluon.models.registry import get_model_config, override_model_config
from senet_gluon.models.resnet import ClassificationNetwork
from senet_gluon.runtime import NDArray, gluon

GLUONCV = "gluoncv:"


@dataclass(frozen=True)
class GateOptions:
    """None leaves a model's own choice."""

    gate: str | None = None  # se, eca or none
    reduction: int | None = None
    squeeze: Squeeze | None = None
    excitation: Excitation | None = None
    stages: tuple[int, ...] | None = None
    placement: Placement | None = None  # given, the gates are added to the baseline by `add_se`

    def __post_init__(self) -> None:
        if self.gate not in (None, "se", "eca", "none"):
            raise SenetError(f"Unknown gate {self.gate!r}. Use se, eca or none.")

    @property
    def chosen(self) -> dict[str, object]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def add_gates(self, net: gluon.HybridBlock, example: NDArray) -> gluon.HybridBlock:
        if self.gate == "none":
            return net
        attention = partial(
            Attention,
            reduction=self.reduction or 16,
            squeeze=self.squeeze or "avg",
            excitation=self.excitation or "sigmoid",
        )
        return add_se(
            net, example, gate=ECA if self.gate == "eca" else attention, placement=self.placement or "branch"
        )


def has_gates(name: str) -> bool:
    return name.removeprefix(GLUONCV).startswith(("se_", "senet", "efficientnet", "mobilenetv3"))


def build(
    name: str, classes: int, channels: int, gates: GateOptions, spatial_dims: int = 2
) -> gluon.HybridBlock:
    """An uninitialized network: one of ours, or gluoncv:NAME."""
    dimensions = {} if spatial_dims == 2 else {"spatial_dims": spatial_dims}
    if name.startswith(GLUONCV):
        if dimensions:
            raise SenetError(f"{name} takes 2D images, and the data has {spatial_dims} spatial axes.")
        if has_gates(name) and gates.chosen:
            raise SenetError(
                f"The gates of {name} are fixed, so {format_list(list(gates.chosen))} can't be chosen."
            )
        return create_gluoncv_classifier(name.removeprefix(GLUONCV), classes)
    if gates.gate == "none" or gates.placement or get_model_config(name).reduction is None:
        return ClassificationNetwork(
            override_model_config(name, {"reduction": None, **dimensions}), classes, channels
        )
    options = {"reduction": gates.reduction, "squeeze": gates.squeeze, "excitation": gates.excitation}
    chosen = {
        **options,
        **dimensions,
        "se_stages": gates.stages,
        "gate": ECA if gates.gate == "eca" else None,
    }
    spec = override_model_config(name, {key: value for key, value in chosen.items() if value is not None})
    return ClassificationNetwork(spec, classes, channels)
