"""The upstream wheels, pinned by hash, and their installation into the bundle directory."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from .patches import apply_patches

BUNDLE_NAME = "senet_gluon_bundled"
USES_CUDA = os.environ.get("SENET_GLUON_CUDA") == "1"


@dataclass(frozen=True)
class Wheel:
    distribution: str
    version: str
    platform_tag: str
    sha256: str


GLUONCV = Wheel(
    "gluoncv", "0.10.5.post0", "any", "93318cfda39ac3ac0fae3226f425f86b5edeafa581323e4f24927655538929ee"
)
# By (sys.platform, machine, USES_CUDA).
_MXNET_WHEELS = {
    ("linux", "x86_64", False): Wheel(
        "mxnet",
        "1.9.1",
        "manylinux2014_x86_64",
        "65d5dac162c87a14d138d888b54494d515036d9047ae804ff51f770bd02197a6",
    ),
    ("linux", "x86_64", True): Wheel(
        "mxnet_cu117",
        "1.9.1",
        "manylinux2014_x86_64",
        "dd68fe970cb33461e2cd23038749633be36008c2f9cf57df1051081396057b4d",
    ),
    ("darwin", "x86_64", False): Wheel(
        "mxnet",
        "1.9.1",
        "macosx_10_13_x86_64",
        "73c045f65ad05fe9ca3c4202e10471703b57231f8ac8b05d973ec2ab362178fb",
    ),
}


def select_mxnet_wheel() -> Wheel:
    key = (sys.platform, platform.machine(), USES_CUDA)
    if key not in _MXNET_WHEELS:
        sys.exit(
            f"senet_gluon can't be installed: MXNet 1.9.1 has no usable {'CUDA ' * USES_CUDA}build for "
            f"{platform.system()} on {platform.machine()}. Use x86-64 Linux, which may be WSL 2 or a "
            "container started with --platform linux/amd64."
        )
    return _MXNET_WHEELS[key]


def download_wheel(wheel: Wheel, directory: Path) -> Path:
    """pip uses the configured package index, and rejects a file whose hash differs."""
    requirements = directory / "requirements.txt"
    requirements.write_text(f"{wheel.distribution}=={wheel.version} --hash=sha256:{wheel.sha256}")
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--platform", wheel.platform_tag]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, "-r", requirements, "-d", directory], check=True
    )
    return next(directory.glob(f"{wheel.distribution}-*.whl"))


def install_bundle(site_directory: Path) -> None:
    """The .pth file appends the bundle to sys.path, so a separately installed MXNet takes precedence."""
    bundle = site_directory / BUNDLE_NAME
    shutil.rmtree(bundle, ignore_errors=True)
    for wheel in (select_mxnet_wheel(), GLUONCV):
        with (
            tempfile.TemporaryDirectory() as directory,
            zipfile.ZipFile(download_wheel(wheel, Path(directory))) as archive,
        ):
            # Without its .dist-info, whose numpy<2 requirement the patches remove.
            names = [name for name in archive.namelist() if name.startswith(("mxnet/", "gluoncv/"))]
            archive.extractall(bundle, [name for name in names if not name.startswith("mxnet/include/")])
        (bundle / f"{wheel.distribution}.origin").write_text(f"{wheel}\n")
    apply_patches(bundle)
    shutil.copy(Path(__file__).with_name("NOTICE"), bundle)
    shutil.copy(Path(__file__).parents[2] / "LICENSE", bundle)  # all three projects use Apache-2.0
    (site_directory / f"{BUNDLE_NAME}.pth").write_text(f"{BUNDLE_NAME}\n")
