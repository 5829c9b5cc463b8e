"""Ten training steps of SE-ResNet-50 on the first GPU, optimizer included, beside timm. All use bfloat16."""

import numpy as np
import torch
from filelock import FileLock

from benchmarks.harness import compare, create_contender

SHAPE, STEP_COUNT = (128, 3, 224, 224), 10


def repeat_step(run_step):
    def work():
        for _ in range(STEP_COUNT):
            run_step()
        torch.cuda.synchronize()

    work()
    torch.cuda.empty_cache()
    work.get_megabytes = lambda: torch.cuda.memory_reserved() >> 20
    return work


def create_backend(net, shape, optimizer, compiles):
    """The backend, and a batch of images that are resident on the GPU."""
    from senet_gluon import Preprocessing
    from senet_gluon.backends.process_group import ProcessGroup
    from senet_gluon.backends.protocol import TrainingBatch
    from senet_gluon.backends.task import TrainingTask
    from senet_gluon.backends.torch.training import TorchTrainingBackend
    from senet_gluon.data.augmentation import Augmentation, AugmentationParameters
    from senet_gluon.data.deferred_images import DeferredImages
    from senet_gluon.models.initialization import initialize_network
    from senet_gluon.objective import SINGLE_LABEL
    from senet_gluon.runtime import mx

    initialize_network(net, [mx.cpu()], seed=0)
    class_count = net(mx.nd.zeros((1, *shape[1:]))).size
    options = {"momentum": 0.9, "wd": 1e-4}
    task = TrainingTask(
        net,
        net,
        shape,
        class_count,
        False,
        SINGLE_LABEL,
        None,
        mx.optimizer.create(optimizer, **options),
        [mx.gpu()],
        ProcessGroup(),
        0,
        "bfloat16",
        True,
        compile=compiles,
    )
    generator, indices = np.random.default_rng(0), np.arange(shape[0])
    pixels = generator.integers(256, size=(shape[0], *shape[2:], shape[1]), dtype=np.uint8)
    transforms = AugmentationParameters(Augmentation(flip=True), shape[0], 0, 0).encode(
        indices, indices, *shape[2:]
    )
    images = DeferredImages(pixels, transforms, Preprocessing(*shape[2:], (120,) * 3, (60,) * 3), True, None)
    return TorchTrainingBackend(task), TrainingBatch(
        images, SINGLE_LABEL.create_targets(generator.integers(class_count, size=shape[0]), class_count), None
    )


def create_our_step(name, lock):
    from senet_gluon import get_model

    backend, batch = create_backend(get_model(name), SHAPE, "nag", compiles=False)
    with FileLock(lock):  # cuDNN selects its algorithms while the GPU is otherwise idle
        backend.run_step(batch, 1e-3, 0)
        backend.close()
    backend, batch = create_backend(get_model(name), SHAPE, "nag", compiles=True)
    return repeat_step(lambda: backend.run_step(batch, 1e-3, 0))


def create_timm_step(name, lock, is_compiled):
    """Compiled, the whole step is also captured as a CUDA graph."""
    import timm

    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(torch.cuda.Stream())
    net = timm.create_model(name).cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(net.parameters(), 1e-3, 0.9, weight_decay=1e-4, nesterov=True, fused=True)
    images = torch.randn(SHAPE, device="cuda").to(memory_format=torch.channels_last)
    labels = torch.randint(1000, SHAPE[:1], device="cuda")

    def run_step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = torch.nn.functional.cross_entropy(net(images), labels)
        loss.backward()
        optimizer.step()

    with FileLock(lock):
        run_step()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    if not is_compiled:
        return repeat_step(run_step)
    net, graph = torch.compile(net), torch.cuda.CUDAGraph()
    run_step()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        run_step()
    work = repeat_step(graph.replay)
    work.captured_state = run_step  # the graph doesn't keep its tensors alive
    return work


def create_contenders(name, timm_name, lock):
    return {
        f"ours, {name}": create_contender("gpu_step.create_our_step", name, lock),
        f"timm {timm_name}, eager": create_contender("gpu_step.create_timm_step", timm_name, lock, False),
        f"timm {timm_name}, compiled": create_contender("gpu_step.create_timm_step", timm_name, lock, True),
    }


def main(temporary_directory, peers):
    lock = temporary_directory / "lock"
    contenders = create_contenders("se_resnet50", "seresnet50", lock)
    contenders["timm resnet50, compiled"] = create_contender(
        "gpu_step.create_timm_step", "resnet50", lock, True
    )
    compare(f"{STEP_COUNT} steps on {SHAPE}, {torch.cuda.get_device_name()}", contenders, rounds=5)
