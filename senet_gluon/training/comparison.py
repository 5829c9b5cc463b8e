"""`compare`: SE variants against their baseline, on paired seeds."""

import io
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import NamedTuple, Unpack, cast

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from senet_gluon.data.sources import DataSource
from senet_gluon.data.splits import DatasetSplits, load_splits
from senet_gluon.data.tables import TableOptions
from senet_gluon.dataclass_fields import replace_fields
from senet_gluon.environment import get_distributed_info, log
from senet_gluon.environment.signals import capture_stop_signals
from senet_gluon.errors import Interrupted, SenetError, format_list
from senet_gluon.graph.tracing import get_named_parameters
from senet_gluon.models.factory import GateOptions, build
from senet_gluon.models.initialization import initialize_network, preserve_random_state
from senet_gluon.runtime import mx
from senet_gluon.storage import PathLike, write_atomically
from senet_gluon.training.api import train
from senet_gluon.training.config_file import has_valid_type
from senet_gluon.training.options import InputOptions, RecipeOptions, TrainOptions, select_given_options
from senet_gluon.training.recipe import Recipe

FORMAT_VERSION = 1
_RESULT_FILE = "comparison.json"
type _Changes = dict[str, object]  # to the options of `train`
Vary = str | Sequence[str] | Mapping[str, Sequence[object]]


class _Result(NamedTuple):
    accuracy: float
    parameters: int
    seconds: float


@dataclass(frozen=True)
class Variant:
    """`difference` is the mean gain over the baseline, and `margin` half its 95% confidence interval."""

    name: str
    accuracies: list[float]  # by seed; R² for a regression
    parameters: int
    seconds: float  # of training, for one run
    difference: float = 0.0
    margin: float | None = None  # one seed gives none

    @property
    def verdict(self) -> str:
        if self.margin is None:
            return "one seed can't tell"
        if abs(self.difference) <= self.margin:
            return "within the noise"
        return "better" if self.difference > 0 else "worse"


@dataclass(frozen=True)
class Comparison:
    count: int  # of the images scored
    variants: list[Variant]  # the baseline first

    def table(self) -> str:
        plain, *others = self.variants
        width = max(len(variant.name) for variant in self.variants)
        lines = [
            f"{self.count} images, {len(plain.accuracies)} paired seed(s); ± is the 95% interval",
            f"{'':<{width}}  accuracy  parameters  seconds  points gained",
        ]
        for each in self.variants:
            line = f"{each.name:<{width}}{np.mean(each.accuracies):>10.2%}"
            line += f"{each.parameters:>12,}{each.seconds:>9.0f}"
            margin = "" if each.margin is None else f" ± {100 * each.margin:.2f}"
            lines.append(
                line + (f"  {100 * each.difference:+.2f}{margin}, {each.verdict}" if each in others else "")
            )
        return "\n".join(lines)

    def create_figure(self) -> Figure:
        plain, *others = self.variants
        figure = Figure(figsize=(7, 1.3 + 0.45 * len(others)), layout="constrained")
        axes = figure.subplots()
        for row, each in enumerate(others):
            by_seed = 100 * np.subtract(each.accuracies, plain.accuracies)
            axes.errorbar(
                100 * each.difference, row, xerr=100 * (each.margin or 0), fmt="o", color="C0", capsize=4
            )
            axes.plot(by_seed, [row] * len(by_seed), "|", color="0.3")
        names = [
            f"{v.name}\n{v.parameters / plain.parameters:.2f}x size, {v.seconds / plain.seconds:.2f}x time"
            for v in others
        ]
        axes.set_yticks(range(len(others)), names, fontsize=8)
        axes.axvline(0, color="k", linewidth=0.8)
        axes.set(xlabel="points gained over the baseline: each seed, the mean and its 95% interval")
        axes.set_ylim(len(others) - 0.5, -0.5)
        return figure


@capture_stop_signals()
@preserve_random_state()
def compare(
    data: DataSource = None,
    *,
    out: PathLike,
    model: str | None = None,
    vary: Vary = (),
    seeds: int = 3,
    **options: Unpack[InputOptions],
) -> Comparison:
    """Train a model's baseline and each variant on the same seeds. `options` go to `train`.

    `vary` is like {"reduction": [4, 16]} or "reduction=4,16". Called again, it goes on where it stopped.
    """
    directory, variants = Path(out), _parse_variants(vary)
    if seeds < 1:
        raise SenetError(f"seeds must be at least 1; got {seeds}.")
    if any(directory.glob("*")) and not any(directory.glob("*/seed-0")):
        raise SenetError(f"{directory} isn't empty and isn't a comparison. Choose another --out.")
    _validate_variants(variants, model)
    select_given_options(options, InputOptions, "compare")
    table, skip_bad = options.pop("table", None) or TableOptions(), bool(options.pop("skip_bad", False))
    table = replace(table, group_column=options.pop("group_column", None) or table.group_column)
    data = load_splits(
        data, options.pop("val", None), 0.1, 0, skip_bad, table, options.pop("objective", None)
    )
    if not data.val or data.val_was_trained_on:
        raise SenetError("A comparison needs validation images that aren't trained on.")
    runs: dict[str, list[_Result]] = {name: [] for name in variants}
    for seed in range(seeds):  # interleaved, since a machine's speed drifts
        for name, changes in variants.items():
            log.info("Comparing: %s, seed %d of %d.", name, seed + 1, seeds)
            runs[name].append(
                _run(data, directory / name / f"seed-{seed}", model, seed, {**options, **changes})
            )
    comparison = Comparison(
        len(data.val),
        [
            _summarize_runs(name, each, next(iter(runs.values())), len(data.val))
            for name, each in runs.items()
        ],
    )
    if get_distributed_info().rank == 0:
        png = io.BytesIO()
        comparison.create_figure().savefig(png, format="png", dpi=100)
        write_atomically(directory / "comparison.png", png.getvalue())
        write_atomically(
            directory / _RESULT_FILE,
            json.dumps({"format_version": FORMAT_VERSION, **asdict(comparison)}).encode(),
        )
    return comparison


def _parse_variants(vary: Vary) -> dict[str, _Changes]:
    """The baseline comes first. It has no gates, unless only recipe options are varied."""
    if not isinstance(vary, Mapping):
        texts, vary = [vary] if isinstance(vary, str) else vary, {}
        for option, _, listed in (text.partition("=") for text in texts):
            vary[option.strip()] = [*vary.get(option.strip(), ()), *listed.split(",")]
    vary, gate_options = vary or {"gate": ["se"]}, [field.name for field in fields(GateOptions)]
    known = [*gate_options, *RecipeOptions.__annotations__, "optimizer", "recipe"]
    baseline: _Changes = {"gates": GateOptions(gate="none")} if vary.keys() & set(gate_options) else {}
    variants = {"plain" if baseline else "baseline": baseline}
    for option, values in vary.items():
        if option not in known:
            raise SenetError(f"Can't vary {option!r}. Give OPTION=A,B with one of: {format_list(known, 99)}.")
        for value in values:
            text = "+".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip()
            if option not in gate_options:
                base = {} if option == "gate_rate" else baseline  # it has no effect without gates
                variants[f"{option}={text}"] = base | {option: _parse_recipe_value(option, text)}
            elif text != "none":
                variants[f"{option}={text}"] = {
                    "gates": replace_fields(GateOptions(), {option: _parse_value(option, text)})
                }
    return variants


def _parse_recipe_value(option: str, text: str) -> object:
    value: object = text
    with suppress(ValueError):
        value = json.loads(text.lower())
    if not has_valid_type(option, value):
        raise SenetError(f"{option} can't be {text!r}.")
    if option in RecipeOptions.__annotations__:
        replace_fields(Recipe(1, 1), {option: value})  # checks its range
    return value


def _parse_value(option: str, text: str) -> str | int | tuple[int, ...]:
    try:
        if option == "stages":
            return tuple(map(int, text.split("+")))
        return int(text) if option == "reduction" else text
    except ValueError as error:
        raise SenetError(f"{option} takes integers; got {text!r}.") from error


def _validate_variants(variants: dict[str, _Changes], model: str | None) -> None:
    """Build each variant once, so that an invalid value fails before any training."""
    for gates in (changes["gates"] for changes in variants.values() if "gates" in changes):
        assert isinstance(gates, GateOptions)
        build(model or "se_resnet18", 2, 3, gates)
        if gates.placement:
            net = build("resnet_small", 2, 3, gates)
            initialize_network(net, [mx.cpu()], seed=0)
            gates.add_gates(net, mx.nd.zeros((1, 3, 8, 8)))


def _run(
    data: DatasetSplits,
    directory: Path,
    name: str | None,
    seed: int,
    options: _Changes,
) -> _Result:
    """A finished run is only read."""
    try:
        model, _ = train(
            data,
            **cast(TrainOptions, options | {"model": name, "seed": seed, "out": directory, "resume": True}),
        )
    except Interrupted as stop:
        raise Interrupted("Stopped. Run the same command again to continue.", stop.signal_number) from stop
    params = [param for param in get_named_parameters(model.net).values() if param.grad_req != "null"]
    seconds = sum(len(data.train) / row["images_per_second"] for row in model.history)
    return _Result(
        model.history[-1][f"val_{data.objective.metric}"],
        sum(int(np.prod(param.shape)) for param in params),
        seconds,
    )


def _summarize_runs(name: str, runs: list[_Result], plain: list[_Result], count: int) -> Variant:
    accuracies, parameters, seconds = zip(*runs)
    gains = np.subtract(accuracies, [run.accuracy for run in plain])
    margin = None
    if len(gains) > 1:
        # The margin is at least the binomial error of the validation set, since few seeds can agree by
        # chance.
        least = 1.96 * np.sqrt(max(0, np.mean(accuracies) * (1 - np.mean(accuracies))) / count / len(gains))
        margin = float(max(stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains), least))
    return Variant(
        name, list(accuracies), parameters[0], float(np.median(seconds)), float(gains.mean()), margin
    )
