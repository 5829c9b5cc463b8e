import pytest

from senet_gluon import SenetError, evaluate, load, record_gates, train
from senet_gluon.data.sources import SAMPLE
from tests.helpers import create_color_dataset, create_random_tensor, write_image_directory


def gate_count(model):
    return len(record_gates(model.net, create_random_tensor(1, *model.preprocessing.shape)))


def test_weights_alone_keep_the_architecture_and_get_a_new_head(trained, tmp_path, caplog):
    model, _ = train(
        write_image_directory(tmp_path / "data"), weights=trained, epochs=1, out=tmp_path / "run"
    )
    assert (model.labels, gate_count(model)) == (["blue", "green", "red"], 3)
    assert "New: the head, with 3 outputs" in caplog.text and "converted to gray" in caplog.text


def test_the_same_classes_keep_their_head(trained, tmp_path):
    model, _ = train(SAMPLE, weights=trained, epochs=1, lr=1e-6, batch_size=200, out=tmp_path)
    assert model.history[0]["val_top1"] > 0.8


def test_a_plain_checkpoint_gets_gates_and_takes_gray_images(hub, tmp_path, caplog):
    images, labels = create_color_dataset(40)
    data = (images[:, :, :, 0], labels)
    model, directory = train(data, model="se_resnet18", weights=hub, epochs=3, size=32, out=tmp_path)
    assert "New: 8 gates" in caplog.text and gate_count(load(directory)) == 8
    assert evaluate(model, data)["count"] == model.scores["count"]
    with pytest.raises(SenetError, match="don't fit"):
        train(data, model="se_resnet50", weights=hub, out=tmp_path / "other")


def test_a_gluoncv_classifier_with_gates(tmp_path, server, monkeypatch):
    monkeypatch.setenv("MXNET_GLUON_REPO", server[1])  # should a download ever be tried
    data = write_image_directory(tmp_path / "data", size=80, suffix="jpg")
    train(data, model="gluoncv:cifar_resnet20_v1", with_se=True, size=16, epochs=1, out=tmp_path / "run")
    assert gate_count(load(tmp_path / "run")) == 9
    for name in ("nothing", "ssd_512_resnet50_v1_voc", "fcn_resnet50_voc", "center_net_resnet18_v1b_voc"):
        with pytest.raises(SenetError, match=name):
            train(data, model=f"gluoncv:{name}", out=tmp_path / name)


def test_runs_are_numbered_and_resume_takes_the_latest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directories = [
        train(create_color_dataset(12), epochs=1, resume=resume)[1].name for resume in (True, False, True)
    ]
    assert directories == ["run-1", "run-2", "run-2"]
