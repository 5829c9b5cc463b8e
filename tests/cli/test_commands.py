import json
import os
import sys

import pytest

from senet_gluon.doctor import explain_import_failure
from tests.helpers import COMMAND, run, run_checked, run_python, write_image_directory


def test_from_a_directory_to_predictions(tmp_path):
    data = write_image_directory(tmp_path / "my data", 60)
    (data / "red").rename(data / "red\x1b[2J")
    result = run_checked(*COMMAND, "train", data, "--epochs", "30", "--no-flip", cwd=tmp_path)
    assert "not trained on" in result.stdout and "Classes: blue (20)" in result.stderr
    assert "leaving out" in run_checked(*COMMAND, "evaluate", "runs/run-1", data, cwd=tmp_path).stdout
    assert "Saved to runs/run-1" in result.stdout and "Epoch 30/30" in result.stderr
    run_checked(*COMMAND, "export", "runs/run-1", "--out", "e", "--format", "onnx", cwd=tmp_path)
    scores = json.loads(run_checked(*COMMAND, "evaluate", tmp_path / "e", data, "--json").stdout)
    assert scores["count"] + scores["trained_on"] == 60 and scores["top1"] > 0.7
    assert (
        "features.6.0"
        in run_checked(*COMMAND, "gates", "runs/run-1", data, "--out", "g", cwd=tmp_path).stdout
    )

    (tmp_path / "bad.png").touch()
    result = run(*COMMAND, "predict", tmp_path / "e", tmp_path / "bad.png", data / "green", "--json")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.returncode == 1 and "bad.png" in result.stderr
    assert len(lines) == 20 and list(lines[0]) == ["path", "labels", "probabilities"]
    assert lines[0]["labels"][0] == "green" and "red\x1b[2J" in lines[0]["labels"]
    assert "red\\x1b[2J" in run_checked(*COMMAND, "predict", tmp_path / "e", data / "green/1.png").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "absent"], "absent doesn't exist"),
        (["train", "--model", "resnet5"], "Unknown model"),
        (["train", "--device", "gpu:99"], "--device cpu"),
        (["evaluate", "absent"], "absent is not a directory"),
    ],
)
def test_a_mistake_is_one_message(arguments, message, tmp_path):
    result = run(*COMMAND, *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert message in result.stderr and not list(tmp_path.iterdir())


def test_models():
    assert "28,088,024" in run_checked(*COMMAND, "models").stdout


def test_help_does_not_load_mxnet():
    result = run_checked(sys.executable, "-X", "importtime", *COMMAND[1:], "train", "--help")
    assert "--resume" in result.stdout and "mxnet" not in result.stderr


def test_every_core_is_used_unless_the_user_chose():
    code = "import os, senet_gluon.runtime, senet_gluon.environment as e\n"
    code += "print(os.environ['OMP_NUM_THREADS'], e.count_usable_cores())"
    threads, cores = run_python(
        code, env={k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    ).split()
    assert threads == cores
    assert run_python(code, env=os.environ | {"OMP_NUM_THREADS": "7"}).split()[0] == "7"


def test_it_works_beside_torch_2_and_without_libgl(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.13.0'")
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    code = "import senet_gluon, mxnet, torch\nprint(senet_gluon.import_gluoncv().model_zoo.__name__)"
    assert run_python(code, env=os.environ | {"PYTHONPATH": str(tmp_path)}).strip() == "gluoncv.model_zoo"


def test_doctor_reports_and_explains(tmp_path):
    assert "devices: cpu" in run(*COMMAND, "doctor").stdout
    (tmp_path / "mxnet.py").write_text("raise OSError('libquadmath.so.0: cannot open shared object file')")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA H100 80GB HBM3, 9.0'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    result = run(
        *COMMAND,
        "doctor",
        env=os.environ | {"PYTHONPATH": str(tmp_path), "PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""},
    )
    assert (
        result.returncode == 1
        and "libquadmath0" in result.stdout
        and "PyTorch can't use NVIDIA H100" in result.stdout
    )
    assert "driver" in explain_import_failure("OSError: libcuda.so.1: cannot open shared object file")
    assert "CUDA 11" in explain_import_failure("OSError: libcudnn.so.8: cannot open shared object file")


def test_redirected_stderr_has_one_line_per_epoch_and_no_progress_bar(tmp_path):
    stderr = run_checked(*COMMAND, "train", "--epochs", "2", "--size", "12", cwd=tmp_path).stderr
    assert [line[:9] for line in stderr.splitlines() if "poch " in line] == ["Epoch 1/2", "Epoch 2/2"]
    assert "img/s" not in stderr
