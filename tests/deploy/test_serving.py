"""Unknown inputs, extra outputs, and the example beside each export."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

from senet_gluon import SenetError, export, fit, load, load_data
from senet_gluon.classifier.ood import fit_ood_detector
from senet_gluon.data.sources import SAMPLE
from senet_gluon.models.heads import replace_head
from tests.helpers import ROOT, create_small_classifier, get_photo_path, run_checked, run_python


@pytest.fixture(scope="module")
def known():
    return load_data().val.pixels()[500:]


def test_the_score_is_the_cosine_distance_and_keeps_the_known_fraction(trained, known):
    model = load(trained)
    predictions = model.predict(known)
    expected = cdist(model.embed(known), model.ood_detector.centers, "cosine").min(axis=1)
    np.testing.assert_allclose([each.ood_score for each in predictions], expected, atol=1e-5)
    assert np.mean([each.is_unknown for each in predictions]) == pytest.approx(0.05, abs=0.03)
    strict = load(trained, known_fraction=0.5).predict(known)
    assert np.mean([each.is_unknown for each in strict]) == pytest.approx(0.5, abs=0.08)
    assert [each.probabilities for each in strict] == [each.probabilities for each in predictions]
    noise = np.random.default_rng(0).integers(256, size=(8, 28, 28), dtype=np.uint8)
    assert all(each.is_unknown for each in model.predict(noise))


def test_cross_validation_sets_the_threshold_without_held_out_images():
    random = np.random.default_rng(0)
    classes = np.arange(4300) % 3
    features = (3 * random.standard_normal((3, 32))[classes] + random.standard_normal((4300, 32))).astype(
        "f4"
    )
    detector = fit_ood_detector(features[:300], classes[:300], features[:0])
    scores = cdist(features[300:], detector.centers, "cosine").min(axis=1)
    assert np.mean(scores <= detector.compute_threshold(0.95)) == pytest.approx(0.95, abs=0.03)


def test_changed_weights_and_earlier_releases_give_no_score(trained, known, tmp_path):
    model = load(trained)
    assert model.net and model.predict(known[0]).ood_score is not None
    model.net.features[0].weight.data()[:] *= 2
    assert model.predict(known[0]).ood_score is None
    with pytest.raises(SenetError, match="no ood_score"):
        export(model, tmp_path / "e", outputs=("logits", "ood_score"))
    earlier = next(path.parent for path in (ROOT / "tests/fixtures/release_0_2").rglob("network.json"))
    assert load(earlier).predict(known[0]).is_unknown is None


@pytest.mark.parametrize("format", ["symbol", "onnx"])
def test_extra_outputs(format, trained, known, tmp_path):
    model, directory = (
        load(trained),
        export(trained, tmp_path / "e", format=format, outputs=("ood_score", "logits", "embedding")),
    )
    Image.fromarray(known[0, :, :, 0]).save(tmp_path / "a.png")
    (result,), expected = run_example(directory, [tmp_path / "a.png"]), model.predict(known[0])
    assert (result["label"], result["is_unknown"]) == (expected.label, expected.is_unknown)
    np.testing.assert_allclose(result["embedding"], model.embed(known[0])[0], atol=1e-4)
    for score in (result["ood_score"], load(directory).predict(known[0]).ood_score):
        assert score == pytest.approx(expected.ood_score, abs=1e-5)


def test_the_onnx_example_runs_on_openvino_without_onnx_runtime(trained, tmp_path):
    directory = export(trained, tmp_path / "onnx", format="onnx", outputs=("logits", "ood_score"))
    path = get_photo_path("chelsea.png")
    (result,), expected = run_example(directory, [path], ["onnxruntime"]), load(trained).predict(path)
    assert (result["label"], result["ood_score"]) == (
        expected.label,
        pytest.approx(expected.ood_score, abs=1e-4),
    )


def run_example(directory, paths, blocked_modules=()):
    code = f"""import runpy, sys
sys.modules.update(dict.fromkeys({["senet_gluon", *blocked_modules]}))
sys.argv = ["", *{[*map(str, paths)]}]
runpy.run_path({str(directory / "example.py")!r}, run_name="__main__")"""
    return [json.loads(line) for line in run_python(code).splitlines()]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    directory, photo = tmp_path_factory.mktemp("photos"), Image.open(get_photo_path("chelsea.png"))
    for orientation, size in enumerate(
        [(451, 301), (37, 211), (999, 77), (16, 16), (5, 9), (640, 483), (131, 67), (97, 405)], 1
    ):
        exif = Image.Exif()
        exif[0x0112] = orientation
        photo.resize(size).convert("L" if orientation == 7 else "RGB").save(
            directory / f"{orientation}.jpg", exif=exif
        )
    photo.convert("RGBA").save(directory / "opaque.png")
    return sorted(directory.iterdir())


@pytest.mark.parametrize(("format", "stretch"), [("symbol", False), ("onnx", True)])
def test_the_example_agrees_on_odd_sizes_and_orientations(format, stretch, photos, tmp_path):
    model = create_small_classifier()
    model.preprocessing = replace(
        model.preprocessing, crop_fraction=0.875, stretch=stretch, interpolation="bicubic"
    )
    results = run_example(
        export(model, tmp_path / "e", format=format, outputs=("logits", "embedding")), photos
    )
    assert [result["label"] for result in results] == [each.label for each in model.predict(photos)]
    np.testing.assert_allclose(
        [result["embedding"] for result in results], model.embed(photos), rtol=1e-4, atol=1e-4
    )


def test_the_int8_example_and_the_command_line(trained, known, tmp_path):
    Image.fromarray(known[0, :, :, 0]).save(tmp_path / "a.jpg", quality=95)
    Image.effect_noise((28, 28), 120).save(tmp_path / "noise.png")
    (result,) = run_example(export(trained, tmp_path / "e", int8=SAMPLE), [tmp_path / "a.jpg"])
    assert result["label"] == load(trained).predict(tmp_path / "a.jpg").label
    assert (
        "(unknown"
        in run_checked(sys.executable, "-m", "senet_gluon", "predict", trained, tmp_path / "noise.png").stdout
    )


def test_a_head_that_reads_the_squeezes_gets_a_score_from_the_last_features(trained, known):
    start = load(trained)
    net = replace_head(start.net, (1, 1, 28, 28), 2, read_squeezes=True)
    model = fit(
        net,
        (known[:60], np.arange(60) % 2),
        freeze="backbone",
        head_first=True,
        epochs=0,
        flip=False,
        preprocessing=start.preprocessing,
    )
    expected = cdist(start.embed(known[60]), model.ood_detector.centers, "cosine").min()
    assert model.predict(known[60]).ood_score == pytest.approx(expected, abs=1e-5)
