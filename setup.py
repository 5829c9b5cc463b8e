import sys
from pathlib import Path

from setuptools import Command, Distribution, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel

sys.path.insert(0, str(Path(__file__).parent / "scripts"))
from bundling.wheels import USES_CUDA, install_bundle, select_mxnet_wheel

PLATFORM_TAG = select_mxnet_wheel().platform_tag

# MXNet's CUDA build doesn't declare NVIDIA's libraries.
CUDA_LIBRARIES = ["cuda-runtime", "cuda-nvrtc", "cublas", "cufft", "curand", "cusolver", "cusparse"]
CUDA = ["nvidia-cudnn-cu11<9", *(f"nvidia-{name}-cu11" for name in [*CUDA_LIBRARIES, "nvtx", "nccl"])]
BUNDLE_DEPENDENCIES = [
    *("autocfg", "graphviz", "opencv-python", "packaging", "pandas", "portalocker", "pyyaml", "yacs"),
    *(CUDA if USES_CUDA else []),
]
# A project on Python 3.12 may have its own MXNet, which needs NumPy 1 and the distutils in setuptools.
# Later releases of these libraries require NumPy 2, so pip would upgrade it and break that MXNet.
PYTHON_3_12 = [
    "setuptools",
    "opencv-python<4.12",
    "scipy<1.18",
    "pandas<3.1",
    "contourpy<1.4",
    "ml_dtypes<0.6",
    "imagecodecs<=2026.1.14",
    "tifffile<=2026.3.3",
    "pyarrow<26",
]
OPENVINO = ["openvino>=2025"]
GPU = ["torch>=2.11"]
MPI = ["mpi4py>=4", "mpich"]
NOTEBOOK = ["ipykernel", "nbclient", "nbformat"]
TOOLS = ["pytest", "pytest-timeout", "pytest-xdist", "scikit-image", "ruff", "mypy", "import-linter"]


class InstallBundle(Command):
    """Runs as `install_data`, the one step whose output both a wheel and an editable wheel include."""

    def initialize_options(self) -> None:
        self.install_dir = ""

    def finalize_options(self) -> None:
        self.install_dir = self.get_finalized_command("install").install_data

    def run(self) -> None:
        install_bundle(Path(self.install_dir).with_name("purelib"))

    def get_outputs(self) -> list[str]:
        return []


class BundlingDistribution(Distribution):
    def has_data_files(self) -> bool:
        return True

    has_data = has_data_files  # the name that editable installs look for


class PlatformWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", PLATFORM_TAG


setup(
    name="senet_gluon",
    version="0.3.0",
    description="Squeeze-and-Excitation networks for MXNet Gluon",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.12",
    packages=find_packages(include=["senet_gluon*"], exclude=["*.sample"]),
    package_data={
        "senet_gluon": ["py.typed", "*.pyi", "imagenet.tsv", "deploy/templates/*"],
        "senet_gluon.data": ["sample/*"],
    },
    include_package_data=False,
    install_requires=[
        *BUNDLE_DEPENDENCIES,
        *(f"{requirement}; python_version<'3.13'" for requirement in PYTHON_3_12),
        "charset-normalizer>=3",
        "click>=8.2",
        "filelock",
        "huggingface_hub",
        "imagecodecs",
        "lazy_loader",
        "loky",
        "matplotlib>=3.8",
        "numpy>=1.26",
        "onnx>=1.16",
        "onnxruntime>=1.18; python_version<'3.15'",
        "openvino>=2025; python_version>='3.15'",  # ONNX Runtime has no build for it
        "openpyxl",
        "pillow>=11.3",
        "pillow-heif",
        "psutil",
        "pyarrow",
        "requests",
        "safetensors>=0.4",
        "scipy",
        "tensorboardX",
        "tifffile",
        "tomli-w",
        "tqdm",
        "xxhash",
    ],
    extras_require={
        "gpu": GPU,
        "openvino": OPENVINO,
        "mpi": MPI,
        "notebook": [*NOTEBOOK, "jupyterlab"],
        "dev": GPU + OPENVINO + MPI + NOTEBOOK + TOOLS,
    },
    entry_points={"console_scripts": ["senet-gluon = senet_gluon.cli:main"]},
    distclass=BundlingDistribution,
    cmdclass={"install_data": InstallBundle, "bdist_wheel": PlatformWheel},
)
