"""model.json, which describes the files of a run directory or an export directory."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from senet_gluon.classifier.ood import DEFAULT_KNOWN_FRACTION, OodDetector
from senet_gluon.data.bit_depth import FULL_16_BITS
from senet_gluon.data.hashing import NO_IDS
from senet_gluon.data.preprocessing import Preprocessing
from senet_gluon.dataclass_fields import from_known_fields
from senet_gluon.errors import SenetError
from senet_gluon.objective import ObjectiveName
from senet_gluon.storage import write_atomically

FORMAT_VERSION = 3
MANIFEST = "model.json"
Kind = Literal["trainable", "symbol", "int8", "onnx", "int8_onnx"]
_RECORD, _DETECTOR = "trained_on.bin", "ood.safetensors"
_SYMBOL_FILES = ("model-symbol.json", "model-0000.params")
FILES = {
    "trainable": ("network.json", "weights.params"),
    "symbol": _SYMBOL_FILES,
    "int8": _SYMBOL_FILES,
    "onnx": ("model.onnx",),
    "int8_onnx": ("model.onnx",),
}


@dataclass(frozen=True)
class Manifest:
    kind: Kind
    labels: list[str]
    preprocessing: Preprocessing | None  # None for a network that doesn't take one batch of images
    objective: ObjectiveName
    architecture: dict[str, object] | None = None  # of one of our own networks
    outputs: Sequence[str] = ("logits",)
    known_fraction: float = DEFAULT_KNOWN_FRACTION
    ood_threshold: float | None = None  # at `known_fraction`
    trained_on: np.ndarray = field(default_factory=lambda: NO_IDS)  # these two have files of their own
    ood_detector: OodDetector | None = None

    def describe(self) -> dict[str, object]:
        """In JSON's types."""
        document = asdict(replace(self, trained_on=NO_IDS, ood_detector=None))
        return {key: value for key, value in document.items() if key not in ("trained_on", "ood_detector")}

    def write(self, directory: Path, contents: list[bytes]) -> None:
        """Write the kind's files, then the manifest, whose presence marks the directory as complete."""
        checksums, files = {}, dict(zip(FILES[self.kind], contents, strict=True))
        if len(self.trained_on):
            files[_RECORD] = self.trained_on.astype("<u8").tobytes()
        if self.ood_detector:
            files[_DETECTOR] = self.ood_detector.to_bytes()
        for name, content in files.items():
            write_atomically(directory / name, content)
            checksums[name] = hashlib.sha256(content).hexdigest()
        document = {"format_version": FORMAT_VERSION, **self.describe(), "checksums": checksums}
        write_atomically(directory / MANIFEST, json.dumps(document, indent=1).encode())


def read_model(directory: Path) -> tuple[Manifest, list[bytes]]:
    """The manifest and its files' contents, checked, since MXNet loads corrupt weights in silence."""
    path = directory / MANIFEST
    try:
        document = json.loads(path.read_bytes())
        version = document["format_version"]
        if version == 1:  # one label an image, 16 bits used in full, and no record of the training images
            document["objective"], document["preprocessing"]["value_range"] = "single_label", FULL_16_BITS
        if version < 3 and (document["preprocessing"] or {}).get("stretch"):  # it disabled the crop
            document["preprocessing"]["crop_fraction"] = 1.0
        if version <= FORMAT_VERSION:
            document["labels"] = [str(label) for label in document["labels"]]
            document["preprocessing"] = document["preprocessing"] and Preprocessing(
                **document["preprocessing"]
            )
            manifest = from_known_fields(Manifest, document)
            checksums = {name: document["checksums"][name] for name in FILES[manifest.kind]}
            checksums |= {name: document["checksums"].get(name) for name in (_RECORD, _DETECTOR)}
    except (ValueError, KeyError, TypeError) as error:
        raise SenetError(f"{path} is corrupt: {error!r}. Copy or export the model again.") from error
    if version > FORMAT_VERSION:
        raise SenetError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade senet_gluon."
        )
    *contents, record, detector = (
        _read_checked(directory / name, checksum) for name, checksum in checksums.items()
    )
    return replace(
        manifest,
        trained_on=np.frombuffer(record, "<u8"),
        ood_detector=OodDetector.from_bytes(detector) if detector else None,
    ), contents


def _read_checked(path: Path, checksum: str | None) -> bytes:
    if checksum is None:
        return b""
    if not path.is_file():
        raise SenetError(f"{path} is missing. Copy the whole directory again.")
    content = path.read_bytes()
    # Git on Windows and some editors rewrite the line ends of JSON.
    if path.suffix == ".json":
        content = content.replace(b"\r\n", b"\n")
    if hashlib.sha256(content).hexdigest() != checksum:
        raise SenetError(f"{path} is corrupt: it doesn't match its checksum. Copy or export it again.")
    return content
