"""Device selection."""

import re
from collections.abc import Sequence

from senet_gluon.environment import get_distributed_info, log
from senet_gluon.environment.cuda import GPU_SETUP, list_nvidia_gpus
from senet_gluon.errors import SenetError, get_error_summary
from senet_gluon.runtime import Context, mx, nn

type Devices = str | Context | Sequence[Context] | None


def count_gpus() -> int:
    try:
        return int(mx.context.num_gpus())
    except mx.MXNetError:  # the CUDA build without a usable driver
        return 0


def is_cuda_build() -> bool:
    return bool(mx.runtime.Features().is_enabled("CUDA"))


def check_device(context: Context) -> str | None:
    """Run what training needs: a convolution for cuDNN, and a chain of operators that MXNet fuses."""
    probe = nn.HybridLambda(
        lambda F, x, w: F.relu(F.Convolution(x, w, kernel=(1, 1), num_filter=1, no_bias=True) * 2 + 1)
    )
    probe.hybridize()
    try:
        ones = mx.nd.ones((1, 1, 1, 1), context)
        return None if probe(ones, ones).asscalar() == 3 else "it computes wrong values"
    except mx.MXNetError as error:
        return get_error_summary(error)


def has_working_gpu() -> bool:
    return any(
        check_device(gpu) is None for gpu in _select_local_rank_devices([*map(mx.gpu, range(count_gpus()))])
    )


def parse_devices(choice: Devices, gpu_count: int) -> list[Context]:
    contexts = (
        _parse_text(choice, gpu_count)
        if isinstance(choice, str)
        else [choice]
        if isinstance(choice, Context)
        else list(choice or ())
    )
    if not contexts or len(set(contexts)) < len(contexts):
        raise SenetError(f"List at least one device, and each only once; got {contexts}.")
    return contexts


def resolve_devices(choice: Devices = None) -> list[Context]:
    """MXNet's contexts for auto, cpu, gpu, gpu:0,1 or cpu:0,1, each checked to work."""
    if choice is None or choice == "auto":
        return _select_local_rank_devices(_find_working_gpus()) or [mx.cpu()]
    contexts = parse_devices(choice, count_gpus())
    for context in contexts:
        if context.device_type == "gpu":
            _require(context)
    return contexts


def _parse_text(text: str, gpu_count: int) -> list[Context]:
    if not re.fullmatch(r"(cpu|gpu)(:\d+(,\d+)*)?", text):
        raise SenetError(f"Unknown device {text!r}. Use auto, cpu, gpu, gpu:0,1 or cpu:0,1.")
    kind, _, numbers = text.partition(":")
    every = range(max(1, gpu_count) if kind == "gpu" else 1)
    contexts = [Context(kind, int(number)) for number in (numbers.split(",") if numbers else every)]
    return _select_local_rank_devices(contexts) if kind == "gpu" else contexts


def _select_local_rank_devices(gpus: list[Context]) -> list[Context]:
    """Processes that were started together take one GPU each."""
    process_info = get_distributed_info()
    return (
        gpus
        if not gpus or (process_info.is_single_process and process_info.local_size == 1)
        else [gpus[process_info.local_rank % len(gpus)]]
    )


def _find_working_gpus() -> list[Context]:
    visible = [mx.gpu(number) for number in range(count_gpus())]
    # A rank tries only its own GPU, since trying one takes memory on it for good.
    failures = {context: check_device(context) for context in _select_local_rank_devices(visible)}
    for context, failure in failures.items():
        if failure:
            log.warning("%s is left unused: %s. `senet-gluon doctor` may say more.", context, failure)
    if not visible:
        for gpu in list_nvidia_gpus():
            log.warning(
                "%s is left unused. %s", gpu.name, gpu.find_problem(is_cuda_build(), is_visible=False)
            )
    return [context for context, failure in failures.items() if not failure]


def _require(context: Context) -> None:
    """mx.gpu() fails only at first use, so use it."""
    fix = "Use --device cpu (ctx='cpu'), or run `senet-gluon doctor` to see what a GPU needs."
    if list_nvidia_gpus():
        fix = f"To use the GPU through PyTorch, {GPU_SETUP}. {fix}"
    if context.device_id >= count_gpus():
        cause = f"MXNet sees {count_gpus()} GPUs" if is_cuda_build() else "this MXNet is the CPU build"
        raise SenetError(f"There is no {context}: {cause}. {fix}")
    if failure := check_device(context):
        raise SenetError(f"MXNet can't run on {context}: {failure}. {fix}")
