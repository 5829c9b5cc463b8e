"""A run's directory: its lock, its run.json, its metrics and their plot."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from senet_gluon.errors import SenetError
from senet_gluon.storage import write_atomically
from senet_gluon.training.config import TrainingConfig

RUNS = Path("runs")
type History = list[dict[str, float]]


def get_default_directory(resume: bool) -> Path:
    """The next free runs/run-N or, to resume, the latest."""
    numbers = [int(path.name[4:]) for path in RUNS.glob("run-*") if path.name[4:].isdecimal()]
    return RUNS / f"run-{max(1, max(numbers, default=0) + (not resume))}"


def read_stored_config(directory: Path, resume: bool) -> TrainingConfig | None:
    """None for an unused directory. Raises if the directory holds anything but a run to resume."""
    if directory.exists() and not directory.is_dir():
        raise SenetError(f"{directory} is a file. Choose another --out.")
    if (directory / "run.json").exists():
        if not resume:
            raise SenetError(f"{directory} holds a run already. Add --resume, or choose another --out.")
        return TrainingConfig.read(directory / "run.json")
    if any(not path.name.startswith(".") for path in directory.glob("*")):
        raise SenetError(f"{directory} already exists, isn't empty and isn't a run. Choose another --out.")
    return None


@contextmanager
def lock_run_directory(directory: Path, config: TrainingConfig, resume: bool) -> Iterator[None]:
    """Write run.json, or compare it with `config`. The system releases the lock if the process is killed."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise SenetError(f"Another run is using {directory}. Stop it, or choose another --out.") from error
    with lock:
        if (stored := read_stored_config(directory, resume)) is None:
            write_atomically(directory / "run.json", config.to_json().encode())
        elif changes := config.describe_changes(stored):
            raise SenetError(
                f"Can't resume {directory} with another {', '.join(changes)}. "
                "Restore what it started with, or choose another --out."
            )
        yield


def write_metrics(directory: Path, history: History) -> None:
    write_atomically(directory / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in history).encode())


def write_curves(directory: Path, history: History) -> None:
    from matplotlib.figure import Figure  # slow to import, and needed only at the end
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 3), layout="constrained")
    epochs = [row["epoch"] for row in history]
    titles = {"loss": "Loss (training has label smoothing)", "top1": "Accuracy"}
    if "train_r2" in history[0]:
        titles = {"loss": "Loss", "r2": "R²"}
    for axes, (metric, title) in zip(figure.subplots(1, 2), titles.items()):
        for split, label in (("train", "training"), ("val", "validation")):
            if f"{split}_{metric}" in history[0]:
                axes.plot(epochs, [row[f"{split}_{metric}"] for row in history], ".-", label=label)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if axes.lines:
            axes.legend(frameon=False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=90)
    write_atomically(directory / "curves.png", png.getvalue())
