"""A training step, forward and backward, beside the baseline and the peers."""

from benchmarks.harness import compare, create_contender
from benchmarks.networks import build
from senet_gluon import accelerate
from senet_gluon.environment.cpu_features import has_native_bfloat16
from senet_gluon.runtime import mx, release_idle_threads


def create_step(name, shape, accelerated=False, options=None, precision="float32", device="cpu"):
    ctx = mx.Context(device)
    net, x = build(name, shape, options), mx.nd.random.normal(shape=shape, ctx=ctx)
    net.collect_params().reset_ctx(ctx)
    net.hybridize(static_alloc=True, static_shape=True)
    net = accelerate(net, x, precision=precision) if accelerated else net
    release_idle_threads()  # the peers get this too

    def work():
        with mx.autograd.record():
            y = net(x)
        y.backward()
        mx.nd.waitall()

    return work


def main(temporary_directory, peers):
    for layers, shape, peer, options in [
        (20, (128, 3, 32, 32), "gluoncv2:seresnet20_cifar10", {}),
        (50, (8, 3, 224, 224), "gluoncv:se_resnet50_v1", {"variant": "original"}),  # GluonCV's strides
    ]:
        ours = f"se_resnet{layers}"
        contenders = {
            "ours, accelerated": create_contender("step.create_step", ours, shape, True, options),
            "our baseline, accelerated": create_contender("step.create_step", ours[3:], shape, True, options),
            "ours, only hybridized": create_contender("step.create_step", ours, shape, False, options),
            peer: create_contender("step.create_step", peer, shape),
            "PyTorch, channels last": create_contender(
                "torch_peers.create_step", layers, shape, python=peers
            ),
            "PyTorch, compiled": create_contender(
                "torch_peers.create_step", layers, shape, False, True, python=peers
            ),
        }
        if has_native_bfloat16():
            for label, name in (("ours", ours), ("our baseline", ours[3:])):
                contenders[f"{label}, bfloat16"] = create_contender(
                    "step.create_step", name, shape, True, options, "bfloat16"
                )
            for label, compiled in (("", False), (", compiled", True)):
                contenders[f"PyTorch, bfloat16{label}"] = create_contender(
                    "torch_peers.create_step", layers, shape, True, compiled, python=peers
                )
        if layers == 20:
            contenders["the blog's form"] = create_contender("step.create_step", f"blog:{ours}", shape)
        compare(f"Training step of {ours} on {shape}", contenders, rounds=5, seconds=0.8)
