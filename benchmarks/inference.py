"""Saved models beside their baselines and the peers, at 224 pixels."""

import logging
from pathlib import Path

import numpy as np

from benchmarks.harness import compare, create_contender, time_command
from benchmarks.networks import build
from senet_gluon import Classifier, Preprocessing, load
from senet_gluon.backends.runners import create_onnx_runtime_runner as session
from senet_gluon.environment.cpu_features import has_native_bfloat16
from senet_gluon.graph.execution import Executable
from senet_gluon.graph.ir import Graph
from senet_gluon.graph.tracing import trace
from senet_gluon.runtime import mx

OTHER_RUNTIMES = {"OpenVINO": {"runtime": "openvino"}, "MXNet": {"runtime": "mxnet"}}
if has_native_bfloat16():
    OTHER_RUNTIMES["OpenVINO, bfloat16"] = {"precision": "bfloat16"}


def create_inputs(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def create_saved_model_runner(directory, shape, options=None):
    model, x = load(directory, **options or {}), create_inputs(shape)
    return lambda: model.logits(x)


def create_onnx_runtime_runner(path, shape):
    run, x = session(Path(path).read_bytes()), create_inputs(shape)
    return lambda: run(x)


def compile_gluoncv_network(name, shape):
    graph = trace(build(name, shape), shape)
    return Executable(
        Graph.from_symbol(graph.to_symbol().get_backend_symbol("MKLDNN"), graph.get_parameters(), shape)
    )


def create_gluoncv_runner(name, shape):
    run, x = compile_gluoncv_network(name, shape), create_inputs(shape)
    return lambda: run(x)


def create_gluoncv_int8_runner(name, shape):
    x = create_inputs(shape)
    calibration = mx.io.NDArrayIter(x, np.zeros(len(x)), len(x))
    net = mx.contrib.quantization.quantize_net(
        build(name, shape),
        calib_data=calibration,
        calib_mode="naive",
        num_calib_examples=len(x),
        logger=logging,
    )
    net.hybridize(static_alloc=True, static_shape=True)
    batch = mx.nd.array(x)
    return lambda: net(batch).asnumpy()


def main(temporary_directory, peers):
    for layers in (50, 18):
        directory, peer = temporary_directory / str(layers), f"gluoncv:se_resnet{layers}_v1"
        for name in ("se_resnet", "resnet"):
            options = {"variant": "original"} if layers == 50 else {}  # GluonCV's strides
            net = build(f"{name}{layers}", (1, 3, 224, 224), options)
            model = Classifier(net, range(1000), Preprocessing(224, 224, (120,) * 3, (60,) * 3))
            model.save(directory / name)
        peer_values = directory / "torch.onnx"
        if peers:
            time_command(
                peers,
                "-c",
                f"from benchmarks.torch_peers import *; export_network({layers}, '{peer_values}')",
            )
        for batch in (1, 16):
            shape = (batch, 3, 224, 224)
            contenders = {
                "ours, float": create_contender(
                    "inference.create_saved_model_runner", directory / "se_resnet", shape
                ),
                "our baseline, float": create_contender(
                    "inference.create_saved_model_runner", directory / "resnet", shape
                ),
                "GluonCV, fused": create_contender("inference.create_gluoncv_runner", peer, shape),
            }
            for label, options in OTHER_RUNTIMES.items():
                for owner, name in (("ours", "se_resnet"), ("our baseline", "resnet")):
                    contenders[f"{owner}, {label}"] = create_contender(
                        "inference.create_saved_model_runner", directory / name, shape, options
                    )
            if peers:
                contenders["PyTorch's file on ONNX Runtime"] = create_contender(
                    "inference.create_onnx_runtime_runner", peer_values, shape
                )
            compare(f"Inference of se_resnet{layers}, batch {batch}", contenders, rounds=5, seconds=0.25)
