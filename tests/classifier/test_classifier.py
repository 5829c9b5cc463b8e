import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from senet_gluon import SenetError, evaluate, load
from senet_gluon.runtime import gluon, mx
from tests.helpers import (
    FIXTURES,
    assert_close,
    assert_same_weights,
    create_color_dataset,
    create_small_classifier,
    write_image_directory,
)


def probabilities(model, images):
    """Straight from the Gluon block, with none of the fast path."""
    inputs = (images - np.array([120, 110, 100])) / np.array([60, 50, 40])
    return model.net(mx.nd.array(inputs.transpose(0, 3, 1, 2))).softmax().asnumpy()


def by_class(model, predictions):
    return np.array([[p.probabilities[p.labels.index(label)] for label in model.labels] for p in predictions])


@pytest.mark.parametrize(("size", "count"), [(16, 1), (16, 20), (16, 35), (128, 3)])
def test_any_number_of_images_matches_the_network(size, count):
    model, (images, _) = create_small_classifier(size), create_color_dataset(count, size)
    predictions = model.predict(images)
    assert_close(by_class(model, predictions), probabilities(model, images))
    assert all(p.probabilities == sorted(p.probabilities, reverse=True) for p in predictions)


def test_batch_sizes_can_vary_between_calls():
    model, (images, _) = create_small_classifier(), create_color_dataset(70, 16)
    expected = probabilities(model, images)
    for count in (5, 7, 5, 37, 70, 2):
        assert_close(by_class(model, model.predict(images[:count])), expected[:count])


def test_paths_pictures_arrays_and_directories_agree(tmp_path):
    model, path = create_small_classifier(), write_image_directory(tmp_path, 1, 20) / "blue/0.png"
    image = Image.open(path)
    forms = [path, str(path), image, np.asarray(image), mx.nd.array(np.asarray(image), dtype="uint8")]
    predictions = [*map(model.predict, forms), *model.predict(iter(forms)), *model.predict(tmp_path)]
    assert len({tuple(p.probabilities) for p in predictions[:5]}) == 1
    # A batch may round differently from one image.
    assert_close(by_class(model, predictions), by_class(model, predictions[:1] * 11), 1e-6)
    assert predictions[0].path == str(path) and model.predict([]) == []
    with pytest.raises(SenetError, match=r"absent\.png"):
        model.predict([path, tmp_path / "absent.png"])


def test_streaming_reads_only_a_little_ahead():
    image, read = create_color_dataset(1, 16)[0][0], []
    next(create_small_classifier().stream(read.append(1) or image for _ in range(100_000)))
    assert len(read) < 1000


def test_threads_get_their_own_answers():
    model, (images, _) = create_small_classifier(), create_color_dataset(60, 16)
    with ThreadPoolExecutor(6) as pool:
        predictions = list(pool.map(model.predict, images))
    assert_close(by_class(model, predictions), probabilities(model, images))


def test_predictions_follow_weights_changed_later(tmp_path):
    create_small_classifier().save(tmp_path / "m")
    model, (images, _) = load(tmp_path / "m"), create_color_dataset(3, 16)
    params = model.net.collect_params(".*weight")
    model.predict(images)
    for param in params.values():
        param.set_data(-param.data())
    assert_close(by_class(model, model.predict(images)), probabilities(model, images))


def test_save_and_load_keep_everything_and_never_overwrite(tmp_path):
    model = create_small_classifier()
    model.labels = ['"quoted"\n', "猫", "007"]
    model.save(tmp_path / "a b")
    loaded = load(tmp_path / "a b")
    assert (loaded.labels, loaded.preprocessing) == (model.labels, model.preprocessing)
    assert_same_weights(loaded.net, model.net)
    with pytest.raises(SenetError, match="isn't empty"):
        model.save(tmp_path / "a b")


def newer(content):
    return json.dumps(json.loads(content) | {"format_version": 99}).encode()


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("weights.params", lambda b: b[:500] + bytes(40) + b[540:], "weights.params is corrupt"),
        ("network.json", lambda b: b[:-50], "network.json is corrupt"),
        ("network.json", None, "network.json is missing"),
        ("model.json", lambda b: b[:-50], "model.json is corrupt"),
        ("model.json", None, "model.json is missing"),
        ("model.json", newer, "format version 99"),
    ],
)
def test_a_corrupt_missing_or_too_new_file_is_named(file, damage, message, tmp_path):
    create_small_classifier().save(tmp_path)
    path = tmp_path / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(SenetError, match=message):
        load(tmp_path)


def test_windows_line_ends_do_no_harm(tmp_path):
    create_small_classifier().save(tmp_path)
    for path in tmp_path.glob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert load(tmp_path).labels == ["blue", "green", "red"]


def test_a_mistyped_path_is_not_looked_up_on_the_hub():
    with pytest.raises(SenetError, match="is not a directory"):
        load("runs/absent")


@pytest.mark.parametrize("kind", ["run", "symbol", "onnx", "int8"])
def test_format_version_1_still_opens(kind):
    stored = FIXTURES / "release_0_1"
    expected = json.loads((stored / "logits.json").read_text())
    model = load(stored / kind)
    logits = model.logits(model.preprocessing.normalise(create_color_dataset(3)[0]))
    assert_close(logits, expected, 0.1 if kind == "int8" else 1e-4)


def test_evaluate_matches_a_count_in_numpy():
    model, (images, labels) = create_small_classifier(), create_color_dataset(50, 16)
    expected = probabilities(model, images)
    loader = gluon.data.DataLoader(gluon.data.ArrayDataset(images, labels), 7)
    for data in ((images, labels), loader):
        scores = evaluate(model, data)
        assert (scores["count"], scores["top1"], scores["top5"]) == (
            50,
            (expected.argmax(1) == labels).mean(),
            1,
        )
        assert scores["loss"] == pytest.approx(-np.log(expected[np.arange(50), labels]).mean(), rel=1e-4)


def test_evaluate_matches_classes_by_name_and_counts_skips(tmp_path):
    model = create_small_classifier()
    write_image_directory(tmp_path / "train", 9)
    write_image_directory(tmp_path / "test", 6)
    before = evaluate(model, tmp_path)
    assert before["count"] == 6 and evaluate(model, tmp_path / "train")["count"] == 9
    model.labels.reverse()
    assert evaluate(model, tmp_path)["loss"] != before["loss"]
    (tmp_path / "test/red/bad.png").touch()
    with pytest.raises(SenetError, match=r"bad\.png"):
        evaluate(model, tmp_path)
    assert evaluate(model, tmp_path, skip_bad=True)["skipped"] == 1
    (tmp_path / "test/red").rename(tmp_path / "test/pink")
    with pytest.raises(SenetError, match="pink"):
        evaluate(model, tmp_path)
