"""The resolved settings of a run. run.json stores them, and a resume compares them."""

import json
import os
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Self

from senet_gluon.data.bit_depth import FULL_16_BITS
from senet_gluon.data.preprocessing import Preprocessing
from senet_gluon.data.splits import SplitRule
from senet_gluon.dataclass_fields import from_known_fields
from senet_gluon.errors import SenetError
from senet_gluon.training.recipe import Recipe

FORMAT_VERSION = 3
_DIGEST_NAMES = {"content": "data", "frozen_weights": "frozen weights", "data": "data", "network": "network"}


@dataclass(frozen=True)
class TrainingConfig:
    """A field is None if an earlier format didn't record it. Such a field is not compared."""

    recipe: Recipe
    preprocessing: Preprocessing
    seed: int
    split_rule: SplitRule
    data: str  # digest of the files or arrays, and the labels
    network: str | None = None  # digest of the parameters' names and shapes
    content: str | None = None  # digest of the images of a Dataset or DataLoader
    frozen_weights: str | None = None
    model: str | None = None
    default_model: str | None = None
    weights: str | None = None
    new_head: bool | None = None
    add_se: bool | None = None
    gates: dict[str, object] | None = None
    loss: object = None
    optimizer_settings: object = None
    transform: object = None
    arguments: dict[str, object] | None = None  # options that a resume needn't repeat; not compared

    def to_json(self) -> str:
        document = asdict(self)
        flat = document.pop("recipe") | document.pop("preprocessing") | document
        return json.dumps({"format_version": FORMAT_VERSION, **flat}, indent=1, default=os.fspath)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            document = dict(json.loads(path.read_bytes()))
            version = document.get("format_version")
            if version in range(1, FORMAT_VERSION + 1):
                document = _migrate(document)
                document["recipe"] = from_known_fields(Recipe, document)
                document["preprocessing"] = from_known_fields(Preprocessing, document)
                return from_known_fields(cls, document)
        except (ValueError, KeyError, TypeError) as error:
            raise SenetError(f"{path} is corrupt ({error!r}), so the run's settings are unknown.") from error
        raise SenetError(f"{path} has format version {version}, which is too new. Upgrade senet_gluon.")

    def describe_changes(self, stored: Self) -> list[str]:
        before, after = json.loads(stored.to_json()), json.loads(self.to_json())
        ignored = {"arguments", *(f.name for f in fields(self) if getattr(stored, f.name) is None)}
        changes = [
            f"{_DIGEST_NAMES[name]} (it has changed)"
            if name in _DIGEST_NAMES
            else f"{name} (was {before[name]!r}, now {value!r})"
            for name, value in after.items()
            if name not in ignored and before[name] != value
        ]
        return list(dict.fromkeys(changes))


def _migrate(document: dict[str, object]) -> dict[str, object]:
    """A recipe field that an earlier format lacks was off, which is the field's default."""
    if document["format_version"] == 1:
        is_small = max(int(str(document["height"])), int(str(document["width"]))) <= 64
        default_model = document.get("model") or ("se_resnet_small" if is_small else "se_resnet18")
        document |= {
            "split_rule": "position",
            "value_range": FULL_16_BITS,
        }
        if "model" in document and not document.get("weights"):  # a run of `train`, from scratch
            document["default_model"] = default_model
        document["network"] = None  # its digest used another order. The checkpoint's shapes are checked.
    if document["format_version"] != FORMAT_VERSION:
        document |= {name: "" for name in ("model", "weights") if document.get(name, MISSING) is None}
        if document.get("stretch"):  # it disabled the crop
            document["crop_fraction"] = 1.0
        if document.get("head_first") and document.get("weights"):
            document["new_head"] = True
    return document
