"""`fit` and `train`. They differ only in the options that they set here."""

from pathlib import Path
from typing import Unpack

from senet_gluon.classifier.classifier import Classifier
from senet_gluon.data.sources import DataSource
from senet_gluon.dataclass_fields import replace_fields
from senet_gluon.errors import SenetError
from senet_gluon.runtime import gluon
from senet_gluon.training.config_file import read_config
from senet_gluon.training.options import FitOptions, TrainingOptions, TrainOptions, select_given_options
from senet_gluon.training.pipeline import run_training


def fit(net: gluon.Block | Classifier, data: DataSource = None, **options: Unpack[FitOptions]) -> Classifier:
    """Train `net` in place, and return it as a Classifier. docs/training.md describes the options.

    `data` is `load_data`'s result, anything that it takes, or a DataLoader. A Classifier with other
    classes than the data's is copied, and the copy gets a new head.
    """
    given = select_given_options(options, FitOptions, "fit")
    if given.get("resume") and "out" not in given:
        raise SenetError("resume=True needs the run's directory: pass out=.")
    given |= {"model": net, "trains_in_place": True, "holds_out_arrays": False}
    return run_training(_add_data_and_weights(given, data), creates_directory=False)[0]


def train(data: DataSource = None, **options: Unpack[TrainOptions]) -> tuple[Classifier, Path]:
    """What `senet-gluon train` does. Returns the trained model and its run directory."""
    given = select_given_options(options, TrainOptions, "train")
    if path := given.get("config"):
        stored = read_config(path)
        if (base := stored.get("table")) and (table := given.get("table")):
            changes = {name: value for name, value in vars(table).items() if value is not None}
            given["table"] = replace_fields(base, changes)
        given = stored | given
    if given.pop("pretrained", False):
        given["downloads_weights"] = True
    given |= {"trains_in_place": False, "holds_out_arrays": True}
    classifier, directory = run_training(_add_data_and_weights(given, data), creates_directory=True)
    assert directory is not None
    return classifier, directory


def _add_data_and_weights(options: TrainingOptions, data: DataSource) -> TrainingOptions:
    if isinstance(model := options.get("model"), Classifier):
        if "weights" in options:
            raise SenetError("model is a Classifier, which has weights already. Omit weights or model.")
        options["weights"] = model
        del options["model"]
    return options if data is None else options | {"data": data}
