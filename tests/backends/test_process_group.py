import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from senet_gluon import Classifier, Preprocessing, load, se_resnet, train
from senet_gluon.backends.mxnet.training import MxnetTrainingBackend
from senet_gluon.backends.process_group import ProcessGroup
from senet_gluon.backends.protocol import TrainingBatch
from senet_gluon.data.loaders import Shard
from senet_gluon.runtime import nn
from tests.helpers import (
    COMMAND,
    assert_same_weights,
    create_random_tensor,
    create_training_task,
    randomize_parameters,
    run,
    run_checked,
    write_image_directory,
)
from tests.support.random_networks import create_sequential

pytest.importorskip("mpi4py")
MPIEXEC = [Path(sys.executable).with_name("mpiexec"), "-n", "2"]


def kill_a_rank_after_a_checkpoint(command, out):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        while not list(out.glob("checkpoints/*.safetensors")) and job.poll() is None:
            time.sleep(0.01)
        assert job.poll() is None
        ranks = [p for p in psutil.Process(job.pid).children(recursive=True) if "senet_gluon" in p.cmdline()]
        os.kill(ranks[-1].pid, signal.SIGKILL)
        assert job.wait(60) != 0


def test_two_ranks_survive_a_dead_rank_and_match_two_devices(tmp_path):
    # 49 training images leave one for the short batch, so one rank is idle in each epoch.
    data, out = write_image_directory(tmp_path / "data/train", 49).parent, tmp_path / "ranks"
    write_image_directory(data / "val", 6, seed=1)
    options = ["--epochs", "8", "--batch-size", "8", "--mixup", "0.2", "--device", "cpu", "--out", out]
    command = [*MPIEXEC, *COMMAND, "train", data, *options, "--resume"]
    kill_a_rank_after_a_checkpoint(command, out)
    result = run_checked(*command)
    assert result.stdout.count("Saved to") == result.stderr.count("Resuming") == 1
    assert "on 6 images" in result.stdout
    devices, _ = train(data, epochs=8, batch_size=8, mixup=0.2, ctx="cpu:0,1", out=tmp_path / "devices")
    assert_same_weights(load(out).net, devices.net, 1e-5)


def test_fit_under_a_launcher_leaves_the_ranks_identical(tmp_path):
    code = f"""
import os, numpy
from senet_gluon import fit
from tests.helpers import create_color_dataset, create_random_tensor
from tests.helpers import randomize_parameters, create_small_network, get_parameter_values
rank = int(os.environ["PMI_RANK"])
net = randomize_parameters(create_small_network(), create_random_tensor(1, 3, 12, 12), seed=rank)
fit(net, create_color_dataset(21), epochs=8, batch_size=5, focus=2, ctx="cpu")
numpy.concatenate([w.ravel() for w in get_parameter_values(net).values()]).tofile(f"{tmp_path}/{{rank}}")
"""
    run_checked(*MPIEXEC, sys.executable, "-c", code)
    assert (tmp_path / "0").read_bytes() == (tmp_path / "1").read_bytes()


def test_fine_tuning_survives_a_dead_rank_and_matches_two_devices(tmp_path):
    data, start = write_image_directory(tmp_path / "data/train", 33, size=16).parent, tmp_path / "start"
    write_image_directory(data / "val", 7, size=16, seed=1)
    # Wide enough that only its last stage is tuned.
    net = randomize_parameters(
        se_resnet((1, 1), (96, 16), 10, "small", 4), create_random_tensor(1, 3, 16, 16)
    )
    Classifier(net, list("abcdefghij"), Preprocessing(16, 16, (120,) * 3, (60,) * 3)).save(start)
    options = ["--weights", start, "--epochs", "20", "--batch-size", "8", "--device", "cpu"]
    command = [*MPIEXEC, *COMMAND, "train", data, *options, "--out", tmp_path / "ranks", "--resume"]
    kill_a_rank_after_a_checkpoint(command, tmp_path / "ranks")
    log = run_checked(*command).stderr
    assert "Fitted the head on 33 images" in log and "Resuming" in log
    devices, _ = train(data, weights=start, epochs=20, batch_size=8, ctx="cpu:0,1", out=tmp_path / "devices")
    assert json.loads((tmp_path / "ranks/run.json").read_text())["freeze"] == ["early"]
    assert_same_weights(load(tmp_path / "ranks").net, devices.net, 1e-2)


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="needs Open MPI")
def test_open_mpis_launcher(tmp_path):
    launcher = [
        "mpirun.openmpi",
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "btl",
        "self,vader",
        "-n",
        "2",
    ]
    result = run_checked(
        *launcher,
        *COMMAND,
        "train",
        write_image_directory(tmp_path / "data"),
        "--epochs",
        1,
        "--out",
        tmp_path / "run",
    )
    assert "each of 2 ranks" in result.stderr


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_unbound_ranks_share_a_restricted_set_of_cores():
    code = "from senet_gluon.environment import count_usable_cores; print(count_usable_cores())"
    two_cores = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))]
    assert (
        run_checked(*two_cores, *MPIEXEC, "-bind-to", "none", sys.executable, "-c", code).stdout.count("1")
        == 2
    )


def test_an_error_on_rank_0_ends_the_job(tmp_path):
    (tmp_path / "occupied").touch()
    result = run(*MPIEXEC, *COMMAND, "train", "--out", tmp_path)
    assert result.returncode != 0 and "already exists" in result.stderr


def test_a_launcher_without_the_extra_fails(tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ImportError('not installed')")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = run(*MPIEXEC, *COMMAND, "train", "--out", tmp_path / "run", env=env)
    assert result.returncode != 0 and ".[mpi]" in result.stderr and not (tmp_path / "run").exists()


def test_ranks_draw_different_dropout_masks():
    def run_step(rank):
        net, group = create_sequential(nn.Dropout(0.5), nn.Flatten()), ProcessGroup()
        net.add(nn.Dense(3, in_units=64, weight_initializer="ones"))
        net.initialize()
        group.shard = Shard(rank, 2)
        backend = MxnetTrainingBackend(create_training_task(net, (8, 64), process_group=group))
        backend.run_step(TrainingBatch(np.ones((8, 64)), np.ones((8, 3)), None), 0.1, 0)
        return backend.collect_step_outputs()[0].logits

    assert np.array_equal(run_step(1), run_step(1))
    assert not np.array_equal(run_step(0), run_step(1))
