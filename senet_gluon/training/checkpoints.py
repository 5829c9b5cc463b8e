"""Checkpoints: atomic, checksummed safetensors files, of which the newest two are kept."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from senet_gluon.backends.protocol import Arrays
from senet_gluon.environment import log
from senet_gluon.errors import SenetError, get_error_summary
from senet_gluon.storage import write_atomically

FORMAT_VERSION = 1


class RunningTotals(NamedTuple):
    images: float = 0.0
    correct: float = 0.0
    loss: float = 0.0


@dataclass
class TrainingProgress:
    step: int = 0
    sums: RunningTotals = field(default_factory=RunningTotals)  # of the epoch under way, over all ranks
    seconds: float = 0.0  # of that epoch
    history: list[dict[str, float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.sums = RunningTotals(*self.sums)  # JSON gives a list


def _compute_checksum(arrays: Arrays, progress: str) -> str:
    digest = hashlib.sha256(progress.encode())
    for name, value in sorted(arrays.items()):
        digest.update(f"{name} {value.dtype} {value.shape}".encode())
        digest.update(np.ascontiguousarray(value).data)
    return digest.hexdigest()


def _list_checkpoints(directory: Path) -> list[Path]:
    return sorted(directory.glob("step-*.safetensors"), reverse=True)


def write_checkpoint(directory: Path, arrays: Arrays, progress: TrainingProgress) -> None:
    text = json.dumps(asdict(progress))
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "progress": text,
        "sha256": _compute_checksum(arrays, text),
    }
    path = directory / f"step-{progress.step:09}.safetensors"
    try:
        directory.mkdir(exist_ok=True)
        write_atomically(path, safetensors.numpy.save(arrays, metadata))
    except OSError as error:
        kept = "".join(f" {old.name} is still usable." for old in _list_checkpoints(directory)[:1])
        raise SenetError(
            f"Can't write {path}: {error.strerror}.{kept} Fix that, then run again with --resume."
        ) from error
    for old in _list_checkpoints(directory)[2:]:
        old.unlink()


def read_checkpoint(directory: Path) -> tuple[Arrays, TrainingProgress] | None:
    """The newest checkpoint that passes its checksum."""
    for path in _list_checkpoints(directory):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            version = int(metadata["format_version"])
            if version <= FORMAT_VERSION:
                if _compute_checksum(arrays, metadata["progress"]) != metadata["sha256"]:
                    raise ValueError("it doesn't match its checksum")
                return arrays, TrainingProgress(**json.loads(metadata["progress"]))
        except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
            log.warning("%s is corrupt (%s). Using the previous checkpoint.", path, get_error_summary(error))
            # Renamed, so that it doesn't count as one of the two retained checkpoints.
            path.replace(path.with_suffix(".damaged"))
            continue
        raise SenetError(
            f"{path} has format version {version}, too new for this release. Upgrade senet_gluon."
        )
    return None
