"""`import_symbol`: an old checkpoint as a Classifier."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from senet_gluon.classifier.classifier import Classifier
from senet_gluon.data.preprocessing import Preprocessing
from senet_gluon.environment import log
from senet_gluon.errors import SenetError
from senet_gluon.models.checkpoint_import import read_checkpoint_graph
from senet_gluon.storage import PathLike


def import_symbol(
    path: PathLike,
    preprocessing: Preprocessing,
    labels: Sequence[str] | PathLike | None = None,
    *,
    bgr: bool = False,
) -> Classifier:
    """Open NAME-symbol.json with its newest .params, or with the one that `path` names.

    `labels` is a list, or a file with one on each line. With `bgr`, the network takes its channels in
    that order, and so are `preprocessing`'s mean and std.
    """
    imported = read_checkpoint_graph(Path(path).expanduser(), (1, *preprocessing.shape), bgr)
    mean, std = preprocessing.mean, preprocessing.std
    if imported.normalization is not None:
        log.info("The symbol normalizes its own input, so its mean and deviation are used.")
        mean, std = map(tuple, imported.normalization)
    order = slice(None, None, -1 if bgr else 1)
    classes = imported.graph.infer_shapes()[imported.graph.outputs[0]][1]
    if isinstance(labels, str) or hasattr(labels, "__fspath__"):
        lines = Path(str(labels)).read_text("utf-8-sig").splitlines()
        labels = [line.strip() for line in lines if line.strip()]
    names = [str(number) for number in range(classes)] if labels is None else list(labels)
    if len(names) != classes:
        raise SenetError(f"The network has {classes} outputs, but there are {len(names)} labels.")
    return Classifier(
        imported.graph,
        names,
        replace(preprocessing, mean=mean[order], std=std[order]),
        objective="multi_label" if imported.is_multi_label else "single_label",
    )
