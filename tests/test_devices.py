"""Each decision about GPUs and clusters, with stand-ins for them."""

import os

import pytest

from senet_gluon import Attention, accelerate, devices, export, fit
from senet_gluon.environment import cores, cuda
from senet_gluon.environment.cuda import GpuInfo
from senet_gluon.environment.launcher import DistributedInfo, get_distributed_info
from senet_gluon.graph.tracing import trace_structure
from senet_gluon.runtime import mx
from tests.helpers import create_color_dataset, create_small_classifier, create_small_network
from tests.support.networks import build

SLURM = {"SLURM_PROCID": 5, "SLURM_LOCALID": 1, "SLURM_NODEID": 2, "SLURM_STEP_NUM_TASKS": 7}
SLURM["SLURM_STEP_TASKS_PER_NODE"] = "2(x2),3"


@pytest.fixture
def environment(monkeypatch):
    return lambda variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SLURM | {"PMI_RANK": 5, "PMI_SIZE": 7}, DistributedInfo(5, 7, 1, 3)),
        (SLURM | {"PMIX_RANK": 5}, DistributedInfo(5, 7, 1, 3)),
        (SLURM, DistributedInfo(0, 1, 1, 3)),
        ({"PMIX_RANK": 1}, DistributedInfo(1, None)),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 8}, DistributedInfo()),  # a batch script, before any srun
    ],
)
def test_launchers(variables, expected, environment):
    environment(variables)
    assert get_distributed_info() == expected


@pytest.mark.parametrize(("own", "allowed", "expected"), [(12, 12, 4), (4, 4, 4), (12, 6, 2), (4, 3, 1)])
def test_cores_of_unbound_and_bound_ranks_with_and_without_a_quota(
    own, allowed, expected, environment, monkeypatch
):
    environment(SLURM)
    monkeypatch.setattr(cores, "cpu_count", lambda: allowed)
    monkeypatch.setattr(cores, "_get_affinity", lambda process: set(range(own)))
    monkeypatch.setattr(cores, "_get_launcher_affinity", lambda: set(range(12)))
    assert cores.count_usable_cores() == expected


def test_auto_takes_the_gpus_that_work_and_each_rank_its_own(environment, monkeypatch, caplog):
    monkeypatch.setattr(devices, "count_gpus", lambda: 3)
    monkeypatch.setattr(
        devices, "check_device", lambda gpu: "no kernel image" if gpu.device_id == 2 else None
    )
    assert (
        devices.resolve_devices() == [mx.gpu(0), mx.gpu(1)]
        and "gpu(2) is left unused: no kernel" in caplog.text
    )
    environment(SLURM | {"PMIX_RANK": 5})
    assert devices.resolve_devices() == devices.resolve_devices("gpu") == [mx.gpu(1)]


def test_auto_says_why_it_took_the_cpu(monkeypatch, caplog):
    monkeypatch.setattr(devices, "count_gpus", lambda: 0)
    monkeypatch.setattr(devices, "is_cuda_build", lambda: True)
    monkeypatch.setattr(devices, "list_nvidia_gpus", lambda: [GpuInfo("T4", 7.5, 535)])
    assert devices.resolve_devices() == [mx.cpu()] and "can't see T4" in caplog.text


@pytest.mark.parametrize(
    ("gpu_info", "problem"),
    [
        (GpuInfo("K80", 3.7, 470), "too old"),
        (GpuInfo("T4", 7.5, 470), "520"),
        (GpuInfo("L4", 8.9, 550), None),
    ],
)
def test_gpus(gpu_info, problem):
    found = gpu_info.find_problem(has_cuda_build=True, is_visible=True)
    assert found is None if problem is None else problem in found


def test_the_probe_runs():
    assert devices.check_device(mx.cpu(1)) is None


def test_the_cuda_build_is_spared_its_cudnn_warning(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(cuda, "has_cuda_build", lambda: True)
    cuda.preload_cuda_libraries()
    assert os.environ == {"MXNET_CUDNN_LIB_CHECKING": "0"}


def test_a_gpu_and_every_export_get_global_pooling(tmp_path):
    with mx.gpu():
        assert "Pooling" in {
            node.op for node in trace_structure(Attention(4), (1, 4, 3, 3)).sort_topologically()
        }
    net, x = build("ours")
    with mx.cpu(1):
        accelerate(net, x).export(f"{tmp_path}/model")
    for directory in (tmp_path, export(create_small_classifier(), tmp_path / "e")):
        assert "Adaptive" not in (directory / "model-symbol.json").read_text()


def test_deterministic_mode_lasts_for_the_run():
    seen = []
    record = [lambda run: seen.append(os.environ.get("MXNET_ENFORCE_DETERMINISM"))]
    for deterministic in (True, False):
        fit(
            create_small_network(),
            create_color_dataset(9),
            epochs=1,
            deterministic=deterministic,
            callbacks=record,
        )
    assert seen == ["1", None]


def test_ranks_inside_one_slurm_task_share_its_cores(environment, monkeypatch):
    environment({"SLURM_CPUS_PER_TASK": 16, "PMI_RANK": 0, "PMI_SIZE": 4, "MPI_LOCALNRANKS": 4})
    monkeypatch.setattr(cores, "cpu_count", lambda: 16)
    monkeypatch.setattr(cores, "_get_affinity", lambda process: set(range(16)))
    assert cores.count_usable_cores() == 4
