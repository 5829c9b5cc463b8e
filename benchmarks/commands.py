"""Each feature once, through the command line and through Python, with a small model and a large one."""

import csv
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

import senet_gluon as sg
from benchmarks.files import write_photos
from benchmarks.harness import COMMAND, time_command
from benchmarks.photos import copy_flowers
from senet_gluon.data.sources import read_splits

TRAINING_OPTIONS = [
    {},
    {"ema": 0.99},
    {"cutmix": 1.0},
    {"rotation": 10.0, "color_jitter": 0.2},
    {"backend": "torch"},
]


@dataclass
class Case:
    run: Path  # a trained model
    images: Path  # class directories that it wasn't trained on
    temporary_directory: Path


def write_table(directory):
    with (directory / "labels.csv").open("w", newline="") as file:
        rows = [(path.relative_to(directory), path.parent.name) for path in directory.glob("*/*")]
        csv.writer(file).writerows([("image", "label"), *rows])
    return directory / "labels.csv"


def iterate_jobs(case):
    """Each job's title, its command's arguments, and the same in Python. OUT stands for a new directory."""
    run, images, one = case.run, case.images, next(case.images.glob("*/*"))
    table, symbol = (
        write_table(images),
        sg.export(run, case.temporary_directory / "symbol") / "model-symbol.json",
    )
    onnx, size = sg.export(run, case.temporary_directory / "onnx", format="onnx"), sg.load(run).preprocessing
    raw = sg.Preprocessing(size.height, size.width, (0,) * size.channels, (1,) * size.channels)
    raw_options = ["--size", f"{size.height}x{size.width}", "--mean", ",".join("0" * size.channels)]
    for runtime in ("onnxruntime", "openvino", "mxnet"):
        yield (
            f"predict, 1 file, {runtime}",
            ["predict", run, one, "--runtime", runtime],
            lambda _, runtime=runtime: sg.load(run, runtime=runtime).predict(one),
        )
    yield "predict, 1 file, ONNX export", ["predict", onnx, one], lambda _: sg.load(onnx).predict(one)
    yield (
        "predict, 1 file, symbol export",
        ["predict", symbol.parent, one],
        lambda _: sg.load(symbol.parent).predict(one),
    )
    yield (
        "audit",
        ["audit", images, "--model", run, "--out", "OUT"],
        lambda out: sg.audit_data(images, run, out),
    )
    yield "predict, all files", ["predict", run, images, "--csv"], lambda _: sg.load(run).predict(images)
    yield "evaluate, with the overlap check", ["evaluate", run, images], lambda _: sg.evaluate(run, images)
    yield "evaluate, a table", ["evaluate", run, table], lambda _: sg.evaluate(run, table)
    yield (
        "evaluate, with the report",
        ["evaluate", run, images, "--out", "OUT"],
        lambda out: sg.evaluate(run, images, out=out),
    )
    yield "explain, 1 file", ["explain", run, one, "--out", "OUT"], lambda _: sg.load(run).explain(one)
    for format in ("symbol", "onnx"):
        yield (
            f"export, {format}",
            ["export", run, "--format", format, "--out", "OUT"],
            lambda out, format=format: sg.export(run, out, format=format),
        )
    yield (
        "import",
        ["import", symbol, *raw_options, "--out", "OUT"],
        lambda out: sg.import_symbol(symbol, raw).save(out),
    )


def time_job(title, arguments, call, temporary_directory):
    command = [temporary_directory / f"{title} 1" if part == "OUT" else part for part in arguments]
    by_command, start = time_command(*COMMAND, *command)[0], time.perf_counter()
    call(temporary_directory / f"{title} 2")
    print(f"  {title:<36}{by_command:7.1f}{time.perf_counter() - start:7.1f}", flush=True)


def create_small_case(temporary_directory):
    images = temporary_directory / "images"
    _, run = sg.train(epochs=1, out=temporary_directory / "run")
    data = sg.load_data("fashion-mnist")
    for index, (pixels, label) in enumerate(zip(data.train.pixels()[-10_000:], data.train.labels[-10_000:])):
        directory = images / str(label)
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[..., 0]).save(directory / f"{index}.png")
    return Case(run, images, temporary_directory)


def create_large_case(temporary_directory):
    data, weights = copy_flowers(temporary_directory / "flowers", 20), "timm/resnet50.a1_in1k"
    _, run = sg.train(data, model="se_resnet50", weights=weights, quick=True, out=temporary_directory / "run")
    return Case(run, data / "test", temporary_directory)


def main(temporary_directory, peers):
    for title, case in {
        "The default model, 10,000 small files": create_small_case(temporary_directory / "small"),
        "SE-ResNet-50, 100 photos": create_large_case(temporary_directory / "large"),
    }.items():
        print(f"\n{title}: seconds for the command, and for Python")
        for job in iterate_jobs(case):
            time_job(*job, case.temporary_directory)
        for format in ("onnx", "symbol"):
            example = case.temporary_directory / format / "example.py"
            seconds, _ = time_command(sys.executable, example, next(case.images.glob("*/*")))
            print(f"  {f'example.py, {format}':<36}{seconds:7.1f}", flush=True)
    print("\nOther jobs")
    time_job(
        "compare, 1 epoch of the sample",
        ["compare", "--epochs", 1, "--seeds", 1, "--out", "OUT"],
        lambda out: sg.compare(epochs=1, seeds=1, out=out),
        temporary_directory,
    )
    for options in TRAINING_OPTIONS:
        flags = [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]
        time_job(
            " ".join(map(str, ["train", *flags])),
            ["train", "--epochs", 1, *flags, "--out", "OUT"],
            lambda out, options=options: sg.train(epochs=1, out=out, **options),
            temporary_directory,
        )
    for count in (10_000, 100_000):
        table, start = (
            write_table(write_photos(temporary_directory / str(count), count, (40, 40))),
            time.perf_counter(),
        )
        read_splits(table)
        print(f"  finding the files of {count:,} rows: {time.perf_counter() - start:.1f} s", flush=True)
