"""The fractions of known, unrelated and near-class photos that get `is_unknown`, and the score's cost."""

import time

import numpy as np

import senet_gluon as sg
from benchmarks.photos import get_data_directory


def list_photos(name):
    paths = sorted(p for p in get_data_directory(name).rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    return [paths[index] for index in np.random.default_rng(1).permutation(len(paths))]


def main(temporary_directory, peers):
    for name, unseen_class, count in [
        ("flower_photos", "tulips", 600),
        ("trashnet", "trash", 600),
        ("hymenoptera", None, 200),
    ]:
        paths = list_photos(name)
        known, near = (
            [p for p in paths if (p.parent.name == unseen_class) == is_near] for is_near in (False, True)
        )
        data = (known[:count], [path.parent.name for path in known[:count]])
        model = sg.load(sg.train(data, pretrained=True, quick=True, out=temporary_directory / name)[1])
        groups = {
            "known": known[count:][:300],
            "ImageNet": list_photos("imagenet")[:300],
            "unseen class": near[:130],
        }
        print(
            name,
            {
                key: f"{np.mean([p.is_unknown for p in model.predict(each)]):.1%}"
                for key, each in groups.items()
                if each
            },
        )
    baseline = sg.load(temporary_directory / name)
    baseline.ood_detector, seconds = None, np.zeros((150, 2))
    for index, column in np.ndindex(seconds.shape):
        start = time.perf_counter()
        (model, baseline)[column].predict(known[index])
        seconds[index, column] = time.perf_counter() - start
    print(f"Prediction time with the score over without: {np.median(seconds[:, 0] / seconds[:, 1]):.3f}")
