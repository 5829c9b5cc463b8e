"""As `gpu_step`, for EfficientNet-B0 and SE-ResNeXt-50."""

from benchmarks.gpu_step import SHAPE, STEP_COUNT, create_contenders
from benchmarks.harness import compare


def main(temporary_directory, peers):
    lock = temporary_directory / "lock"
    contenders = create_contenders("efficientnet_b0", "efficientnet_b0", lock)
    contenders |= create_contenders("se_resnext50_32x4d", "seresnext50_32x4d", lock)
    compare(f"{STEP_COUNT} steps on {SHAPE}", contenders, rounds=5)
