"""Every GluonCV classifier through the ONNX conversion, against the unoptimized graph."""

import time

from senet_gluon import equivalence, import_gluoncv
from senet_gluon.backends.onnx import to_onnx_with_external_data
from senet_gluon.backends.runners import create_onnx_runtime_runner
from senet_gluon.graph.execution import Executable
from senet_gluon.graph.passes.pipelines import PREDICTION, rewrite
from senet_gluon.graph.tracing import trace
from senet_gluon.models.gluoncv_zoo import list_classifier_names
from senet_gluon.runtime import mx

SIZES = {"cifar": 32, "inception": 299, "xception": 299, "nasnet_5": 224, "nasnet_6": 331, "hrnet": 128}


def convert(name):
    size = next((size for family, size in SIZES.items() if name.startswith(family)), 224)
    net, inputs = (
        import_gluoncv().model_zoo.get_model(name, pretrained=False),
        equivalence.generate_random_inputs((1, 3, size, size), 1),
    )
    net.initialize(mx.init.Xavier())
    graph = trace(net, inputs[0].shape)
    start = time.perf_counter()
    run = create_onnx_runtime_runner(*to_onnx_with_external_data(rewrite(graph, PREDICTION)))
    seconds, unoptimized = time.perf_counter() - start, Executable(graph, interpreted=True)
    actual = [equivalence.name_outputs(run(inputs[0]))]
    return seconds, equivalence.find_mismatch(
        actual, lambda x: equivalence.name_outputs(unoptimized(x)), inputs, equivalence.OUTPUTS
    )


def main(temporary_directory, peers):
    for name in list_classifier_names():
        try:
            seconds, problem = convert(name)
            print(f"  {name:<32}{seconds:5.1f} s  {problem or 'agrees'}", flush=True)
        except ValueError as error:
            print(f"  {name:<32}{str(error)[:200]}", flush=True)
