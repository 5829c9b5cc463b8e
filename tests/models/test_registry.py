import pytest

from senet_gluon import SenetError, SEResidual, get_model, import_gluoncv, list_models, se_resnet
from senet_gluon.graph.se_blocks import find_se_blocks
from senet_gluon.graph.tracing import trace, trace_structure
from senet_gluon.models.registry import MODELS, compute_model_complexity
from senet_gluon.runtime import mx, nn
from tests.helpers import assert_close, create_random_tensor, randomize_parameters

GATES = dict(zip((f"efficientnet_b{size}" for size in range(5)), (16, 23, 23, 26, 32)))
GATES |= {"mobilenetv3_small": 9, "mobilenetv3_large": 8}
# From timm, torchvision and imgclsmob's model tables.
PUBLISHED = {
    "resnet18": 11_689_512,
    "resnet50": 25_557_032,
    "resnext50_32x4d": 25_028_904,
    "se_resnet18": 11_778_592,
    "se_resnet34": 21_958_868,
    "se_resnet50": 28_088_024,
    "se_resnet101": 49_326_872,
    "se_resnet152": 66_821_848,
    "se_resnext50_32x4d": 27_559_896,
    "se_resnext101_32x4d": 48_955_416,
    "senet154": 115_088_984,
    "efficientnet_b0": 5_288_548,
    "efficientnet_b4": 19_341_616,
    "mobilenetv3_small": 2_542_856,
    "mobilenetv3_large": 5_483_032,
    "se_resnet20": 274_847,
    "se_resnet56": 862_889,
    "se_resnet110": 1_744_952,
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_parameter_counts(name):
    assert compute_model_complexity(name)[1] == PUBLISHED[name]


def test_multiply_adds():
    assert compute_model_complexity("resnet50")[2] == pytest.approx(4.089e9, rel=1e-3)


@pytest.mark.parametrize("name", list_models())
def test_every_model_hybridizes_with_a_gate_in_each_block(name):
    graph = trace_structure(get_model(name, classes=7, in_channels=1), (2, 1, 37, 45))
    assert graph.infer_shapes()[graph.outputs[0]] == (2, 7)
    assert len(find_se_blocks(graph)) == (
        sum(MODELS[name].depths) if name.startswith("se") else GATES.get(name, 0)
    )


def test_options():
    net = get_model("se_resnet20", se_stages=[3], reduction=8, norm_layer=nn.InstanceNorm)
    names = [se_block.name for se_block in find_se_blocks(trace_structure(net, (1, 3, 32, 32)))]
    assert names == ["features.5.0", "features.5.1", "features.5.2"]
    block = net.features[5][0]
    assert type(block) is SEResidual and block.weight[1].weight.shape == (8, 64)
    assert isinstance(block.bn1, nn.InstanceNorm)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_the_preactivation_form_is_gluoncvs_v2(name):
    x = create_random_tensor(2, 3, 40, 40)
    theirs = randomize_parameters(import_gluoncv().model_zoo.get_model(f"{name}_v2"), x)
    ours = randomize_parameters(get_model(name, variant="preact"), x)
    weights = iter(trace(theirs, x.shape).get_parameters().values())
    params = ours._collect_params_with_prefix()
    for key in trace(ours, x.shape).get_parameters():
        params[key].set_data(mx.nd.array(next(weights)))
    assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: get_model("seresnet50"), "Did you mean se_resnet50"),
        (lambda: get_model("se_resnet50", pretrained=True), "load"),
        (lambda: se_resnet((1, 1), (8,)), "each stage"),
        (lambda: se_resnet(stem="tiny"), "Unknown stem"),
        (lambda: se_resnet(se_stages=[0]), "from 1 to 4"),
    ],
)
def test_invalid_arguments_are_named(build, message):
    with pytest.raises(SenetError, match=message):
        build()
