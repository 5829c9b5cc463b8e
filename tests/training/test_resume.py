import errno
import os
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
from filelock import FileLock

from senet_gluon import SenetError, compare, fit, get_model, load, train
from senet_gluon.backends.mxnet.training import MxnetTrainingBackend
from senet_gluon.environment.cuda import list_nvidia_gpus
from senet_gluon.environment.signals import capture_stop_signals
from senet_gluon.runtime import gluon, mx, nn
from senet_gluon.storage import write_atomically
from senet_gluon.training.checkpoints import read_checkpoint
from tests.helpers import (
    COMMAND,
    FIXTURES,
    assert_same_weights,
    create_color_dataset,
    create_small_network,
    write_image_directory,
)

DATA = create_color_dataset(30)
JITTERED = gluon.data.ArrayDataset(*DATA).transform_first(
    lambda x: mx.nd.array(x).transpose((2, 0, 1)) / 300 + mx.nd.random.uniform(0, 0.1) * np.random.rand()
)


def run_training(out=None, data=DATA, **options):
    net = create_small_network()
    net.features.add(nn.Dropout(0.2))
    return fit(net, data, out=out, **{"epochs": 3, "batch_size": 8, "ctx": "cpu", "mixup": 0.2} | options)


def stop_at(step, out, monkeypatch, **options):
    """Press Ctrl-C during a step."""
    real, calls = MxnetTrainingBackend.run_step, []

    def counted(*arguments):
        calls.append(1)
        if len(calls) == step:
            signal.raise_signal(signal.SIGINT)
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match=f"step {step}.*--resume"):
        patch.setattr(MxnetTrainingBackend, "run_step", counted)
        run_training(out, **options)


def checkpoints(directory):
    return sorted((directory / "checkpoints").glob("*.safetensors"))


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (6, {}),
        (4, {}),
        (12, {}),
        (6, {"ctx": "cpu:0,1"}),
        (6, {"data": JITTERED}),
        (6, {"fine_tune": True}),
        *((step, {"focus": 4, "epochs": 10, "mixup": 0, "batch_size": 4}) for step in (56, 58, 61)),
        (6, {"data": gluon.data.DataLoader(JITTERED, 8, shuffle=True), "mixup": 0}),
    ],
)
def test_ctrl_c_then_resume_gives_the_same_weights_and_metrics(step, options, tmp_path, monkeypatch):
    stop_at(step, tmp_path, monkeypatch, **options)
    resumed, uninterrupted = run_training(tmp_path, resume=True, **options), run_training(**options)
    assert_same_weights(resumed.net, uninterrupted.net)
    assert [row["train_loss"] for row in resumed.history] == [
        row["train_loss"] for row in uninterrupted.history
    ]
    assert len(checkpoints(tmp_path)) == 2


@pytest.mark.parametrize(
    ("number", "status", "ctx"),
    [
        (signal.SIGKILL, -9, "cpu"),
        (signal.SIGTERM, 143, "cpu"),
        pytest.param(
            signal.SIGKILL,
            -9,
            "gpu",
            marks=[pytest.mark.gpu, pytest.mark.skipif(not list_nvidia_gpus(), reason="needs a GPU")],
        ),
    ],
)
def test_a_killed_process_resumes(number, status, ctx, tmp_path):
    data, out = write_image_directory(tmp_path / "data", 60), tmp_path / "run"
    command = [
        *COMMAND,
        "train",
        data,
        "--epochs",
        "12",
        "--device",
        ctx,
        "--deterministic",
        "--out",
        out,
        "--resume",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not checkpoints(out) and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == status
    with pytest.raises(SenetError, match="--resume"):
        load(out)
    train(data, ctx=ctx, out=out, resume=True)
    assert_same_weights(
        load(out).net, train(data, epochs=12, ctx=ctx, deterministic=True, out=tmp_path / "alone")[0].net
    )


def test_changes_are_refused_by_name_but_another_device_is_fine(tmp_path, monkeypatch):
    stop_at(6, tmp_path, monkeypatch)
    for change, name in [
        ({"lr": 0.2}, "lr"),
        ({"seed": 1}, "seed"),
        ({"data": create_color_dataset(30, seed=1)}, "data"),
    ]:
        with pytest.raises(SenetError, match=f"another {name}"):
            run_training(tmp_path, resume=True, **change)
    assert len(run_training(tmp_path, resume=True, ctx="cpu:0,1").history) == 3


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-400] + bytes(400), lambda b: b""])
def test_a_corrupt_checkpoint_falls_back_to_the_one_before(damage, tmp_path, monkeypatch, caplog):
    stop_at(6, tmp_path, monkeypatch)
    newest = checkpoints(tmp_path)[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    assert_same_weights(run_training(tmp_path, resume=True).net, run_training().net)
    assert f"{newest.name} is corrupt" in caplog.text and "Resuming from step 4" in caplog.text


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    stop_at(6, tmp_path, monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(SenetError, match=r"No space.*006.*usable"):
        patch.setattr(os, "fsync", full)
        run_training(tmp_path, resume=True)
    assert_same_weights(run_training(tmp_path, resume=True).net, run_training().net)


def test_a_directory_is_never_shared_or_overwritten(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(SenetError, match="Another run"):
        run_training(tmp_path, resume=True)
    run_training(tmp_path)
    with pytest.raises(SenetError, match="holds a run"):
        run_training(tmp_path)
    (tmp_path / "run.json").unlink()
    with pytest.raises(SenetError, match="isn't a run"):
        run_training(tmp_path, resume=True)


def test_weights_that_are_not_finite_stop_the_run_and_are_not_saved(tmp_path):
    with pytest.raises(SenetError, match=r"finite at step \d+.*learning rate"):
        run_training(tmp_path, lr=1e9, checkpoint_seconds=0)
    arrays, _ = read_checkpoint(tmp_path / "checkpoints")
    assert all(np.isfinite(values).all() for values in arrays.values())


def test_the_last_of_hundreds_of_parameters_is_checked_too():
    net = get_model("se_resnet56", 3)
    assert len(net.collect_params().keys()) > 300
    options = {"epochs": 1, "batch_size": 30, "ctx": "cpu"}
    fit(net, DATA, **options)
    net.output.bias.grad_req = "null"
    net.output.bias.data()[0] = np.nan
    with pytest.raises(SenetError, match="no longer finite"):
        fit(net, DATA, **options)


def test_a_format_1_checkpoint_still_resumes(tmp_path, caplog):
    shutil.copytree(FIXTURES / "release_0_1/stopped_fit", tmp_path / "run")
    assert len(run_training(tmp_path / "run", resume=True).history) == 3
    assert "Resuming from step 6" in caplog.text


def stop_after_first_epoch(run):
    return run.epoch == 1


def test_resume_needs_no_option_to_be_repeated(tmp_path):
    photos = write_image_directory(tmp_path / "photos")
    options = {
        "model": "resnet_small",
        "with_se": True,
        "size": 8,
        "seed": 5,
        "optimizer": "adam",
        "lr": 1e-4,
        "epochs": 2,
    }
    train(photos, out=tmp_path / "run", callbacks=[stop_after_first_epoch], **options)
    resumed, _ = train(out=tmp_path / "run", resume=True)
    assert_same_weights(resumed.net, train(photos, out=tmp_path / "expected", **options)[0].net)


def create_scheduled_sgd(milestone):
    return mx.optimizer.SGD(lr_scheduler=mx.lr_scheduler.MultiFactorScheduler([milestone], 0.1))


def create_scaled_loss(scale):
    return lambda logits, labels: -scale * logits.log_softmax().pick(labels)


@pytest.mark.parametrize(
    ("name", "original", "changed", "message"),
    [
        ("loss", gluon.loss.SoftmaxCrossEntropyLoss(weight=5), None, "loss"),
        ("loss", create_scaled_loss(1), create_scaled_loss(2), "loss"),
        ("optimizer", mx.optimizer.Adam(clip_gradient=1), None, "optimizer_settings"),
        ("optimizer", create_scheduled_sgd(3), create_scheduled_sgd(100), "optimizer_settings"),
        (
            "data",
            gluon.data.ArrayDataset(*DATA),
            gluon.data.ArrayDataset(*create_color_dataset(30, seed=7)),
            "data",
        ),
    ],
)
def test_resume_refuses_a_changed_object(name, original, changed, message, tmp_path):
    run_training(tmp_path, mixup=0, callbacks=[stop_after_first_epoch], **{name: original})
    with pytest.raises(SenetError, match=f"another {message}"):
        run_training(tmp_path, mixup=0, resume=True, **{name: changed})
    assert len(run_training(tmp_path, mixup=0, resume=True, **{name: original}).history) == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_after_the_last_step_stops_compare(number, tmp_path):
    with pytest.raises(KeyboardInterrupt) as stop:
        compare(DATA, out=tmp_path, epochs=1, callbacks=[lambda run: signal.raise_signal(number)])
    assert stop.value.signal_number == number
    assert [path.name for path in tmp_path.iterdir()] == ["plain"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_signal_inside_a_destructor_is_not_lost():
    class SignalsOnDeletion:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt, match="SIGTERM"), capture_stop_signals():
        SignalsOnDeletion()


def test_atomic_writes_flush_the_directory(tmp_path, monkeypatch):
    inodes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: inodes.append(os.fstat(descriptor).st_ino))
    write_atomically(tmp_path / "file", b"content")
    assert inodes == [(tmp_path / "file").stat().st_ino, tmp_path.stat().st_ino]
