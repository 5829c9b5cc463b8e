"""Options that several commands share."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

import senet_gluon

if TYPE_CHECKING:
    from senet_gluon.backends.runners import Runtime
    from senet_gluon.equivalence import Precision

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
skip_bad = click.option(
    "--skip-bad", is_flag=True, default=None, help="Skip unreadable images, and count them."
)
out = click.option("--out", required=True, metavar="DIR", help="A new directory.")
backend = click.option(
    "--backend",
    type=click.Choice(["auto", "mxnet", "torch"]),
    help="Default: MXNet where it can drive the device.",
)
compile = click.option(
    "--compile/--no-compile", default=None, help="torch.compile. Default: for long runs on a GPU."
)
objective = click.option(
    "--objective",
    type=click.Choice(["single_label", "multi_label", "regression"]),
    help="Default: classification, by the labels.",
)
positive = click.IntRange(min=1)


def add_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Take MODEL and the options that say where it runs, and hand the command the loaded model."""

    @click.argument("model")
    @click.option(
        "--runtime",
        type=click.Choice(["auto", "mxnet", "onnxruntime", "openvino", "torch"]),
        default="auto",
        help="Default: ONNX Runtime on the CPU, and MXNet or torch on a GPU.",
    )
    @click.option(
        "--precision",
        type=click.Choice(["float32", "bfloat16"]),
        default="float32",
        help="bfloat16 needs openvino or torch.",
    )
    @click.option("--device", metavar="cpu|gpu|gpu:1|auto", help="Default: cpu, or auto for --runtime torch.")
    @functools.wraps(command)
    def with_model(
        model: str, runtime: "Runtime", precision: "Precision", device: str | None, **options: object
    ) -> None:
        command(senet_gluon.load(model, ctx=device, runtime=runtime, precision=precision), **options)

    return with_model


_TABLE_OPTIONS = {
    "images": "The directory of a table's images. Default: the table's own.",
    "image_column": "The table's column of images, if it can't be told.",
    "label_column": "Its column of labels. Repeat it for columns of 0 and 1.",
    "part_column": "Its column that says train, val or test; or none.",
    "group_column": "Its column of patients, sites or videos, each of which stays in one split.",
    "label_separator": "What stands between several labels in a cell, or none.",
}


def add_table_options(command: Callable[..., None]) -> Callable[..., None]:
    """Take the options for a table of labels, and hand them to the command as `table`."""

    @functools.wraps(command)
    def with_table(*arguments: object, **options: str | None) -> None:
        from senet_gluon.data.tables import TableOptions

        given = {name: value for name in _TABLE_OPTIONS if (value := options.pop(name))}
        command(*arguments, table=TableOptions(**given) if given else None, **options)

    for name, text in reversed(_TABLE_OPTIONS.items()):
        with_table = click.option("--" + name.replace("_", "-"), multiple=name == "label_column", help=text)(
            with_table
        )
    return with_table


def numbers(text: str) -> list[float]:
    return [float(piece) for piece in text.replace(",", " ").split()]
