"""Each command. Public names load on first use, so --help doesn't wait for MXNet."""

import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

import senet_gluon
from senet_gluon.cli import options
from senet_gluon.cli.predictions import PredictionPrinter
from senet_gluon.environment import get_distributed_info
from senet_gluon.environment.signals import capture_stop_signals
from senet_gluon.errors import Interrupted, escape_control_characters
from senet_gluon.storage import create_directory_atomically

if TYPE_CHECKING:
    from senet_gluon.classifier.classifier import Classifier
    from senet_gluon.classifier.scores import Scores, TargetScores
    from senet_gluon.data.sources import DataSource
    from senet_gluon.data.tables import TableOptions


def _call_with_options[T](function: Callable[..., T], *arguments: object, **choices: object) -> T:
    """Click has checked each choice against its option's type."""
    return function(*arguments, **choices)


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> object:
        try:
            with capture_stop_signals():
                return super().invoke(context)
        except Interrupted as stop:  # which click would turn into "Aborted!"
            click.echo(stop, err=True)
            sys.exit(128 + stop.signal_number)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="senet_gluon")
def commands() -> None:
    """Squeeze-and-Excitation networks for MXNet Gluon.

    \b
    DATA is class directories, a table of labels, an archive, an .npz or .rec file, a directory
    of IDX or CIFAR files, or one of fashion-mnist, cifar10 and cifar100.
    MODEL is the --out of train or export, a timm directory, or a hub name such as
    timm/resnet18.a1_in1k.
    """


@commands.command()
@click.argument("data", required=False)
@click.option("--val", metavar="DATA", help="Validation data. Default: DATA's own, else a tenth of it.")
@click.option("--model", metavar="NAME", help="See `models`; or gluoncv:NAME. Default: by image size.")
@click.option("--weights", metavar="MODEL", help="Fine-tune from this model.")
@click.option(
    "--pretrained", is_flag=True, default=None, help="Download a trained network, and fine-tune that."
)
@click.option(
    "--quick", is_flag=True, default=None, help="With --pretrained or --weights, fit only the head."
)
@click.option(
    "--freeze", metavar="WHAT", help="none, early, backbone, all-but-gates, or paths such as features.4."
)
@click.option("--add-se", "with_se", is_flag=True, default=None, help="Add gates to a network that has none.")
@click.option("--reduction", type=options.positive, help="The gates' channels over their hidden width.")
@click.option("--epochs", type=options.positive, help="Default: by the number of images.")
@click.option("--batch-size", type=options.positive, help="Over all devices and ranks.")
@click.option("--size", metavar="N|HxW", help="The network's input, in pixels. Default: by the images.")
@click.option(
    "--first-size",
    type=float,
    metavar="FRACTION",
    help="Start on images of this fraction of the size; 1 is off.",
)
@click.option("--lr", type=float, help="The peak learning rate. Default: by the recipe.")
@click.option("--recipe", type=click.Choice(["default", "paper"]), help="The base for these settings.")
@click.option("--optimizer", metavar="muon|sgd|nag|adam|...", help="Default: muon.")
@click.option(
    "--schedule", type=click.Choice(["linear", "cosine", "step", "constant"]), help="Default: linear."
)
@click.option("--weight-decay", type=float, help="Default: by the recipe.")
@click.option("--momentum", type=float, help="For muon, sgd and nag. Default: 0.9.")
@click.option(
    "--ema", type=float, metavar="DECAY", help="Keep a moving average of the weights as the result."
)
@click.option(
    "--interpolate/--no-interpolate", default=None, help="Average the trained weights with their start."
)
@click.option(
    "--early-stopping/--no-early-stopping",
    default=None,
    help="Stop tuning that gains nothing over the linear probe.",
)
@click.option("--cutmix", type=float, metavar="ALPHA", help="Paste parts of other images; 1 is usual.")
@click.option("--rotation", type=float, metavar="DEGREES", help="Rotate by up to this angle, each way.")
@click.option(
    "--color-jitter", type=float, metavar="FRACTION", help="Vary brightness, contrast and saturation."
)
@click.option("--flip/--no-flip", default=None, help="Mirror images. Default: by a probe of the data.")
@click.option("--mixup", type=float, metavar="ALPHA", help="Mix pairs of images; 0.2 is usual.")
@click.option(
    "--erase", type=click.IntRange(min=0), metavar="SIDE", help="Blank a square in half the images."
)
@click.option("--focus", type=options.positive, metavar="N", help="Show hard images up to N times an epoch.")
@click.option("--class-weight", metavar="balanced|cat=2,dog=1", help="Weigh the classes in the loss.")
@click.option("--seed", type=click.IntRange(min=0), help="Fixes the whole run. Default: 0.")
@click.option("--device", "ctx", metavar="auto|cpu|gpu|gpu:0,1|cpu:0,1", help="Default: auto.")
@options.backend
@options.compile
@click.option(
    "--precision",
    type=click.Choice(["auto", "float32", "bfloat16"]),
    help="Default: the faster.",
)
@click.option(
    "--deterministic", is_flag=True, default=None, help="On a GPU, give up some speed for repeatable results."
)
@click.option("--workers", type=click.IntRange(min=0), help="Decoding threads. Default: one a core.")
@options.skip_bad
@click.option("--out", metavar="DIR", help="Default: the next runs/run-N.")
@click.option("--tensorboard", is_flag=True, default=None, help="Write summaries into the run's directory.")
@click.option(
    "--config", metavar="FILE.toml", help="Read options from a file. Those given here take precedence."
)
@options.objective
@click.option("--resume", is_flag=True, default=None, help="Continue from the newest checkpoint in --out.")
@options.add_table_options
def train(data: str | None, **choices: object) -> None:
    """Train a classifier. With no DATA, on a sample of Fashion-MNIST."""
    classifier, directory = _call_with_options(senet_gluon.train, data, **choices)
    if get_distributed_info().rank == 0:
        if scores := classifier.scores:
            which = "Training accuracy" if scores["is_training_accuracy"] else "Accuracy"
            images = "that it was trained on" if scores["is_training_accuracy"] else "not trained on"
            result = _describe_errors(scores) if "r2" in scores else f"{which}: {scores['top1']:.2%}"
            click.echo(f"{result} on {scores['count']} images {images}")
            _print_class_metrics(scores)
        click.echo(f"Saved to {escape_control_characters(directory)}")


def _describe_errors(scores: "Scores | TargetScores") -> str:
    return "MAE {mae:.4g}, RMSE {rmse:.4g}, R² {r2:.3f}".format(**scores)


def _print_class_metrics(scores: "Scores") -> None:
    from senet_gluon.classifier.metrics import describe_lowest_recalls

    if "per_target" in scores:
        for name, errors in scores["per_target"].items() if len(scores["per_target"]) > 1 else ():
            click.echo(f"{escape_control_characters(name)}: {_describe_errors(errors)}")
        return
    line = "Balanced accuracy {balanced_top1:.2%}, F1 {f1:.2%}, calibration error {calibration_error:.3f}"
    click.echo(line.format(**scores))
    if weakest := describe_lowest_recalls(scores):
        click.echo(escape_control_characters(weakest))


def _read_evaluation_split(
    model: "Classifier", data: str | None, table: "TableOptions | None"
) -> "DataSource":
    from senet_gluon.data.sources import read_splits, select_evaluation_split
    from senet_gluon.data.splits import load_splits

    if table and table.group_column:  # the groups of the training images must be known
        return load_splits(
            data, None, 0, 0, False, table, None if model.objective.has_classes else "regression"
        )
    return select_evaluation_split(read_splits(data, table, model.objective.name))


@commands.command()
@options.add_model_options
@click.argument("data", required=False)
@click.option(
    "--out", metavar="DIR", help="A new directory for the confusion matrix, mistakes and predictions."
)
@options.skip_bad
@options.as_json
@options.add_table_options
def evaluate(
    model: "Classifier",
    data: str | None,
    table: "TableOptions | None",
    out: str | None,
    skip_bad: bool,
    as_json: bool,
) -> None:
    """Score MODEL on DATA's test or validation split, or else on all that it wasn't trained on."""
    scores = senet_gluon.evaluate(
        model, _read_evaluation_split(model, data, table), skip_bad=bool(skip_bad), out=out
    )
    if as_json:
        click.echo(json.dumps(scores))
        return
    line = (
        _describe_errors(scores)
        if "r2" in scores
        else "top-1 {top1:.2%}, top-5 {top5:.2%}, loss {loss:.3f}".format(**scores)
    )
    line += f", on {scores['count']} images"
    if scores["is_training_accuracy"]:
        line += " that the model was trained on: this is training accuracy"
    elif scores["trained_on"]:
        line += f", leaving out {scores['trained_on']} that the model was trained on"
    click.echo(line)
    _print_class_metrics(scores)


@commands.command()
@options.add_model_options
@click.argument("images", nargs=-1, required=True)
@click.option("--top", type=options.positive, default=5, show_default=True, help="Classes for each image.")
@options.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print a table, with a row for each image.")
@click.option(
    "--known-fraction",
    type=click.FloatRange(0, 1, min_open=True),
    help="Of images like the training data, the fraction not marked unknown. Default: 0.95.",
)
def predict(
    model: "Classifier",
    images: tuple[str, ...],
    top: int,
    as_json: bool,
    as_csv: bool,
    known_fraction: float | None,
) -> None:
    """Classify image files, and the images in directories."""
    if as_json and as_csv:
        raise click.UsageError("Choose --json or --csv.")
    if known_fraction and not model.ood_detector:
        raise click.UsageError("--known-fraction can't be applied: the model gives no ood_score.")
    model.known_fraction = known_fraction or model.known_fraction
    failed, printer = False, PredictionPrinter(model, top, "csv" if as_csv else "json" if as_json else "text")
    for result in model.stream(images, top=top):
        if result.error:
            failed = True
            click.echo(f"Error: {result.error}", err=True)
        else:
            printer.print(result)
    sys.exit(int(failed))


@commands.command()
@click.argument("data")
@click.option("--model", metavar="MODEL", help="The network whose embedding is used.")
@click.option("--pretrained", is_flag=True, help="Download a trained network, and use that.")
@options.out
@options.add_table_options
def audit(data: str, model: str | None, pretrained: bool, out: str, table: "TableOptions | None") -> None:
    """Find wrong labels, near-duplicates, leaks between splits and outliers in DATA."""
    click.echo(senet_gluon.audit_data(data, model, out, pretrained=pretrained, table=table).summarize())
    click.echo(f"Open {escape_control_characters(Path(out, 'audit.html'))}")


@commands.command()
@click.argument("model")
@options.out
@click.option("--format", type=click.Choice(["symbol", "onnx", "timm"]), default="symbol", show_default=True)
@click.option("--int8", metavar="DATA", help="Quantize, calibrating on DATA's training images.")
@click.option("--outputs", default="logits", show_default=True, help="Any of logits,embedding,ood_score.")
def export(model: str, out: str, **choices: object) -> None:
    """Write MODEL for deployment, and check it."""
    click.echo(
        f"Exported to "
        f"{escape_control_characters(_call_with_options(senet_gluon.export, model, out, **choices))}"
    )


@commands.command()
@options.add_model_options
@click.argument("data", required=False)
@options.out
@options.add_table_options
def gates(model: "Classifier", data: str | None, table: "TableOptions | None", out: str) -> None:
    """Plot MODEL's gates on DATA, and measure each SE block's effect on accuracy."""
    click.echo(senet_gluon.report_gates(model, _read_evaluation_split(model, data, table), out).table())
    click.echo(f"Plots and numbers are in {escape_control_characters(out)}")


@commands.command()
@click.argument("data", required=False)
@click.option("--model", metavar="NAME", help="Default: as for train.")
@click.option(
    "--vary",
    multiple=True,
    metavar="OPTION=A,B,...",
    help="Compare these with the baseline: gate (se, eca), reduction, squeeze, excitation, placement or "
    "stages (such as 1,2+3); or a recipe option such as lr. Default: the model's own gates.",
)
@click.option("--seeds", type=options.positive, default=3, show_default=True)
@click.option("--epochs", type=options.positive, help="Default: as for train.")
@click.option("--size", metavar="N|HxW", help="Default: as for train.")
@click.option("--device", "ctx", default="auto", metavar="auto|cpu|gpu|gpu:0,1")
@options.backend
@options.compile
@options.skip_bad
@options.objective
@click.option("--out", required=True, metavar="DIR", help="A new directory, or an unfinished comparison's.")
@options.add_table_options
def compare(data: str | None, out: str, **choices: object) -> None:
    """Find out whether SE helps on DATA, by training with and without it on paired seeds."""
    comparison = _call_with_options(senet_gluon.compare, data, out=out, **choices)
    if get_distributed_info().rank == 0:
        click.echo(comparison.table())
        click.echo(f"The plot and the runs are in {escape_control_characters(out)}")


@commands.command()
@options.add_model_options
@click.argument("images", nargs=-1, required=True)
@click.option("--label", help="The class to look for. Default: each image's best.")
@options.out
def explain(model: "Classifier", images: tuple[str, ...], label: str | None, out: str) -> None:
    """Draw MODEL's class activation map over each image."""
    from senet_gluon.classifier.overlay import create_overlay

    failed = False
    with create_directory_atomically(out) as directory:
        for result in model.stream(images, top=1):
            if result.error or result.path is None:
                failed = True
                click.echo(f"Error: {result.error}", err=True)
                continue
            stem = Path(result.path).stem
            names = (f"{stem}-{number}.png" if number > 1 else f"{stem}.png" for number in itertools.count(1))
            name = next(name for name in names if not (directory / name).exists())
            heat = model.explain(result.path, label or result.label)
            create_overlay(result.path, model.preprocessing, heat).save(directory / name)
            click.echo(
                escape_control_characters(f"{result.path}: {label or result.label}, in {Path(out, name)}")
            )
    sys.exit(int(failed))


@commands.command("import")
@click.argument("symbol")
@click.option("--size", required=True, metavar="N|HxW", help="The network's input, in pixels.")
@click.option(
    "--mean",
    type=options.numbers,
    default="0,0,0",
    metavar="R,G,B",
    help="On the 0-255 scale; one value for gray.",
)
@click.option("--std", type=options.numbers, metavar="R,G,B", help="On the 0-255 scale. Default: 1.")
@click.option(
    "--crop", type=float, default=0.875, show_default=True, help="The fraction of the image that is kept."
)
@click.option("--bgr", is_flag=True, help="The network, --mean and --std have the channels in that order.")
@click.option("--labels", metavar="FILE", help="One class on each line.")
@options.out
def import_symbol(
    symbol: str,
    size: str,
    mean: list[float],
    std: list[float] | None,
    crop: float,
    bgr: bool,
    labels: str | None,
    out: str,
) -> None:
    """Turn NAME-symbol.json and its .params into a model directory."""
    from senet_gluon.data.preprocessing import parse_size

    deviations = std or [1.0]
    deviations = deviations * len(mean) if len(deviations) == 1 else deviations
    preprocessing = senet_gluon.Preprocessing(*parse_size(size), tuple(mean), tuple(deviations), crop)
    senet_gluon.import_symbol(symbol, preprocessing, labels, bgr=bgr).save(out)
    click.echo(f"Saved to {escape_control_characters(out)}")


@commands.command()
def models() -> None:
    """List the named models."""
    from senet_gluon.models.registry import compute_model_complexity

    click.echo(f"{'name':<22}{'parameters':>12}{'multiply-adds':>16}  at")
    for name in senet_gluon.list_models():
        size, parameters, count_macs = compute_model_complexity(name)
        click.echo(f"{name:<22}{parameters:>12,}{count_macs:>16,}  {size}x{size}")


@commands.command()
def doctor() -> None:
    """Report versions, threads and devices, and explain what is wrong."""
    from senet_gluon.doctor import diagnose_installation

    metadata, problems = diagnose_installation()
    click.echo("\n".join([*metadata, *(f"Problem: {problem}" for problem in problems)]))
    sys.exit(int(bool(problems)))
