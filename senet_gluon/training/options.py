"""The keywords of `fit`, `train`, `compare` and the command line. None means that an option isn't given."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict, cast

from senet_gluon.backends.selection import BackendName
from senet_gluon.backends.task import Loss
from senet_gluon.classifier.classifier import Classifier
from senet_gluon.data.preprocessing import Preprocessing
from senet_gluon.data.sources import DataSource
from senet_gluon.data.tables import TableOptions
from senet_gluon.data.transforms import Transform
from senet_gluon.devices import Devices
from senet_gluon.equivalence import Precision
from senet_gluon.errors import SenetError, format_list
from senet_gluon.models.factory import GateOptions
from senet_gluon.objective import ObjectiveName
from senet_gluon.runtime import gluon, mx
from senet_gluon.storage import PathLike
from senet_gluon.training.callbacks import UserCallback
from senet_gluon.training.preprocessing_selection import Size
from senet_gluon.training.recipe import Schedule


class RecipeOptions(TypedDict, total=False):
    """The fields of the recipe. Their defaults depend on the data: see docs/recipe.md.

    epochs: The number of passes over the data. With 0, only the head is fitted.
    batch_size: The number of samples in a step, over all devices and ranks.
    lr: The peak learning rate.
    momentum: For the optimizers muon, sgd and nag.
    weight_decay: With Muon, it applies to dense layers, stems and depthwise convolutions.
    conv_rate: Muon's learning rate multiplier for convolutions.
    conv_decay: Muon's weight decay for convolutions.
    gate_rate: Muon's learning rate multiplier for the gates. With 0, they are treated like other layers.
    norm_rate: Muon's learning rate multiplier for BatchNorm.
    warmup: The fraction of the steps in which the learning rate rises.
    label_smoothing: The fraction of each target that is spread over all classes.
    flip: Whether to mirror images horizontally.
    shift: The largest random translation, in pixels.
    erase: The side of the square that is blanked in half of the images.
    min_crop_area: The smallest fraction of an image that a random resized crop keeps.
    mixup: The parameter of mixup's Beta distribution.
    cutmix: The parameter of CutMix's Beta distribution.
    rotation: The largest random rotation, in degrees.
    color_jitter: The largest relative change of brightness, contrast and saturation.
    schedule: The learning rate after the warmup: linear, cosine, step or constant.
    ema: The decay of a moving average of the weights, which becomes the result.
    focus: Hard example mining. An image is sampled up to this many times in an epoch.
    first_size: Progressive resizing. The first images' side, as a fraction of the full side.
    head_first: Whether linear probing sets the head before the first epoch.
    freeze: none, early, backbone, all-but-gates, or the paths of child blocks.
    fixed_statistics: Whether every BatchNorm keeps its running statistics.
    interpolate: Whether the result is an average of the trained weights and those that they started from.
    early_stopping: Whether to stop fine-tuning that gains nothing over linear probing.
    class_weight: "balanced", a weight for each class, or a dict from class name to weight.
    """

    epochs: int | None
    batch_size: int | None
    lr: float | None
    momentum: float | None
    weight_decay: float | None
    conv_rate: float | None
    conv_decay: float | None
    gate_rate: float | None
    norm_rate: float | None
    warmup: float | None
    label_smoothing: float | None
    flip: bool | None
    shift: int | None
    erase: int | None
    min_crop_area: float | None
    mixup: float | None
    cutmix: float | None
    rotation: float | None
    color_jitter: float | None
    schedule: Schedule | None
    ema: float | None
    focus: int | None
    first_size: float | None
    head_first: bool | None
    freeze: str | Sequence[str] | None
    fixed_statistics: bool | None
    interpolate: bool | None
    early_stopping: bool | None
    class_weight: str | Mapping[str, float] | Sequence[float] | None


class CommonOptions(RecipeOptions, total=False):
    """Accepted by `fit`, `train` and `compare`.

    val: The validation data.
    objective: single_label, multi_label or regression. The first two are inferred from the labels.
    group_column: A table's column whose rows stay in one split if they have the same value.
    recipe: "default", or "paper" for the settings of the SE paper.
    transform: A function or an Albumentations pipeline that is applied to each training sample.
    tensorboard: A directory for TensorBoard summaries, or True for one in the run directory.
    ctx: MXNet contexts, or a string such as "auto", "cpu" or "gpu:0,1".
    backend: The library that runs the training step: auto, mxnet or torch.
    compile: Whether the torch backend uses `torch.compile`. "auto" does so for long runs on a GPU.
    preprocessing: A `Preprocessing` that replaces the one chosen from the data.
    accelerate: With False, the network runs as written, without graph rewrites.
    precision: auto, float32 or bfloat16.
    deterministic: Whether a GPU uses only algorithms that give repeatable results.
    loss: A Gluon loss, or a function from logits and labels to each sample's loss.
    optimizer: The name of an MXNet optimizer, or an instance. The default is muon.
    callbacks: `Callback` objects, or functions that are called after each epoch.
    workers: The number of threads that decode images.
    checkpoint_seconds: The interval between checkpoints within an epoch. The default is 180.
    """

    val: DataSource
    objective: ObjectiveName | None
    group_column: str | None
    recipe: Literal["default", "paper"] | None
    transform: Transform | None
    tensorboard: PathLike | bool | None
    ctx: Devices
    backend: BackendName | None
    compile: bool | Literal["auto"] | None
    preprocessing: Preprocessing | None
    accelerate: bool | None
    precision: Precision | Literal["auto"] | None
    deterministic: bool | None
    loss: Loss | None
    optimizer: str | mx.optimizer.Optimizer | None
    callbacks: Sequence[UserCallback]
    workers: int | None
    checkpoint_seconds: float | None


class FitOptions(CommonOptions, total=False):
    """The options of one run.

    seed: It fixes the initial weights, the holdout, the sample order and the augmentation.
    out: The run directory.
    resume: Whether to continue from the newest checkpoint in `out`.
    fine_tune: Whether to use the recipe for a network that is trained already.
    pretrained: In `train`, download a checkpoint. In `fit`, scale Muon's steps for trained weights.
    """

    seed: int | None
    out: PathLike | None
    resume: bool
    fine_tune: bool | None
    pretrained: bool | None


class InputOptions(CommonOptions, total=False):
    """How the data is read.

    size: The network's input size, as a side or as (height, width).
    skip_bad: Whether unreadable images are skipped. Otherwise they are an error.
    table: A `TableOptions`, whose fields are the table options of `load_data`.
    """

    size: Size | None
    skip_bad: bool | None
    table: TableOptions | None


class TrainOptions(FitOptions, InputOptions, total=False):
    """The choice of model.

    model: A name from `list_models`, "gluoncv:NAME", a Gluon block or a `Classifier`.
    weights: The model to fine-tune, as anything that `load` takes or as a `Classifier`.
    quick: Whether to fit only the head, by linear probing.
    with_se: Whether to add gates to a network that has none.
    gates: A `GateOptions`, whose fields are the gate options that `compare` varies.
    reduction: The ratio of a gate's channels to its hidden width.
    config: A TOML file of options. Keywords take precedence over it.
    """

    model: str | gluon.Block | Classifier | None
    weights: PathLike | Classifier | None
    quick: bool | None
    with_se: bool | None
    gates: GateOptions | None
    reduction: int | None
    config: PathLike | None


class TrainingOptions(TrainOptions, total=False):
    """What the entry points add. `model` is no longer a Classifier, and `pretrained` is the recipe's."""

    data: DataSource
    downloads_weights: bool
    holds_out_arrays: bool  # whether arrays and Datasets get a holdout, as files always do
    trains_in_place: bool  # whether a Classifier that keeps its head is modified


def select_given_options(options: Mapping[str, object], accepted: type, function: str) -> TrainingOptions:
    if unknown := sorted(options.keys() - accepted.__annotations__.keys()):
        known = format_list(sorted(accepted.__annotations__), 99)
        raise SenetError(f"Unknown option {format_list(unknown)}. {function} takes: {known}.")
    return cast(TrainingOptions, {name: value for name, value in options.items() if value is not None})
