import inspect

import numpy as np
import pytest

from senet_gluon import ECA, Attention, Residual, SenetError, SEResidual, SqueezeExcitation, get_model
from senet_gluon.runtime import gluon, mx, nn
from tests.helpers import assert_close, create_random_tensor, get_parameter_values, randomize_parameters


def conv(x, w, name, stride=1):
    weight = w[f"{name}.weight"]
    size = weight.shape[2]
    padded = np.pad(x, ((0, 0), (0, 0), (size // 2,) * 2, (size // 2,) * 2))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]
    return np.einsum("nchwij,ocij->nohw", windows, weight) + w[f"{name}.bias"][:, None, None]


def norm(x, w, name):
    gamma, beta, mean, var = (
        w[f"{name}.{key}"][:, None, None] for key in ("gamma", "beta", "running_mean", "running_var")
    )
    return (x - mean) / np.sqrt(var + 1e-5) * gamma + beta


def gates(x, w, first, second):
    means = x.reshape(*x.shape[:2], -1).mean(axis=2)
    hidden = np.maximum(means @ w[f"{first}.weight"].T + w[f"{first}.bias"], 0)
    return 1 / (1 + np.exp(-(hidden @ w[f"{second}.weight"].T + w[f"{second}.bias"])))


def residual(x, w, stride):
    y = norm(conv(np.maximum(norm(conv(x, w, "conv1", stride), w, "bn1"), 0), w, "conv2"), w, "bn2")
    if "weight.1.weight" in w:
        y = y * gates(y, w, "weight.1", "weight.3")[:, :, None, None]
    return np.maximum(y + (conv(x, w, "conv3", stride) if "conv3.weight" in w else x), 0)


@pytest.mark.parametrize("kind", [Residual, SEResidual])
@pytest.mark.parametrize(("channels", "project", "stride"), [(5, False, 1), (8, True, 2)])
def test_matches_numpy_imperative_hybridized_and_exported(kind, channels, project, stride, tmp_path):
    x = create_random_tensor(3, 5, 7, 5)
    block = randomize_parameters(kind(channels, project, stride), x)
    expected = residual(x.asnumpy(), get_parameter_values(block), stride)
    assert (block.conv3 is None) != project
    assert_close(block(x), expected)
    block.hybridize()
    assert_close(block(x), expected)
    block.export(f"{tmp_path}/m")
    reloaded = gluon.SymbolBlock.imports(f"{tmp_path}/m-symbol.json", "data", f"{tmp_path}/m-0000.params")
    assert_close(reloaded(x), expected)
    assert ("broadcast_mul" in (tmp_path / "m-symbol.json").read_text()) == (kind is SEResidual)


@pytest.mark.parametrize("make", [lambda: SEResidual(4), lambda: SqueezeExcitation(4, 2)])
def test_gradients_match_finite_differences(make):
    x = create_random_tensor(2, 4, 5, 3)
    block = randomize_parameters(make(), x)
    block.cast("float64")
    x, weight = x.astype("float64"), create_random_tensor(*x.shape, seed=1).astype("float64")
    x.attach_grad()

    def loss():
        with mx.autograd.record():
            return (block(x) * weight).sum()

    loss().backward()
    params = [p for p in block.collect_params().values() if p.grad_req != "null"]
    for value, grad in [(x, x.grad.copy())] + [(p.data(), p.grad().copy()) for p in params]:
        step = 1e-6 * create_random_tensor(*value.shape, seed=2).astype("float64")
        value += step
        above = loss().asscalar()
        value -= 2 * step
        below = loss().asscalar()
        value += step
        assert (above - below) / 2 == pytest.approx((grad * step).sum().asscalar(), rel=1e-4, abs=1e-11)


def test_attention_is_five_layers():
    attention = randomize_parameters(Attention(6), create_random_tensor(2, 6, 4, 3))
    kinds = [nn.GlobalAvgPool2D, nn.Dense, nn.Activation, nn.Dense, nn.Activation]
    assert len(attention) == 5 and all(map(isinstance, attention, kinds))
    assert attention[1].weight.shape == attention[-2].weight.shape == (6, 6)
    assert (
        attention[:2](create_random_tensor(2, 6, 4, 3)).shape
        == attention(create_random_tensor(2, 6, 4, 3)).shape
        == (2, 6)
    )
    assert Attention(6, reduction=16)[1].weight.shape == (1, 6)
    with pytest.raises(SenetError, match="at least 1"):
        Attention(6, reduction=0)


def test_params_from_classes_laid_out_like_the_blogs_load(tmp_path):
    blog = nn.HybridBlock()
    blog.conv1, blog.conv2, blog.conv3 = nn.Conv2D(6, 3, 2, 1), nn.Conv2D(6, 3, padding=1), nn.Conv2D(6, 1, 2)
    blog.bn1, blog.bn2, blog.weight = nn.BatchNorm(), nn.BatchNorm(), nn.HybridSequential()
    blog.weight.add(nn.GlobalAvgPool2D(), nn.Dense(6), nn.Activation("relu"))
    blog.weight.add(nn.Dense(6), nn.Activation("sigmoid"))
    blog.initialize(mx.init.Normal(0.3))
    x = create_random_tensor(2, 3, 8, 8)
    y = blog.bn2(blog.conv2(blog.bn1(blog.conv1(x)).relu()))
    expected = (y * blog.weight(y).reshape((2, 6, 1, 1)) + blog.conv3(x)).relu()
    blog.save_parameters(f"{tmp_path}/blog.params")
    ours = SEResidual(6, True, 2)
    ours.load_parameters(f"{tmp_path}/blog.params")
    assert_close(ours(x), expected)


@pytest.mark.parametrize("shape", [(3, 6, 9), (2, 6, 4, 6), (1, 6, 6, 6), (2, 6, 3, 4, 5)])
@pytest.mark.parametrize("hybridize", [False, True])
def test_squeeze_excitation_scales_channels_of_any_map(shape, hybridize):
    x = create_random_tensor(*shape)
    layer = randomize_parameters(SqueezeExcitation(6, hidden=3), x)
    layer.hybridize(hybridize)
    scale = gates(x.asnumpy(), get_parameter_values(layer), "excitation.0", "excitation.2")
    expected = x.asnumpy() * scale.reshape(scale.shape + (1,) * (len(shape) - 2))
    assert_close(layer(x), expected)
    assert_close(layer.scale(x, layer.excitation(layer.squeeze(x))), expected)


@pytest.mark.parametrize("hybridize", [False, True])
@pytest.mark.parametrize(("shape", "stride"), [((2, 1, 4, 4), 1), ((2, 8, 2, 2), 2)])
def test_a_shortcut_that_could_broadcast_is_an_error(shape, stride, hybridize):
    block = SEResidual(8, strides=stride)
    block.initialize()
    block.hybridize(hybridize)
    with pytest.raises(ValueError, match="use_1x1conv"):
        block(create_random_tensor(*shape))


@pytest.mark.parametrize(
    ("excitation", "function"),
    [("hard_sigmoid", lambda z: (z / 6 + 0.5).clip(0, 1)), ("tanh", np.tanh), ("relu", lambda z: z.clip(0))],
)
def test_other_squeezes_and_excitations(excitation, function):
    x = 4 * create_random_tensor(3, 6, 4, 3)
    attention = randomize_parameters(Attention(6, squeeze="max", excitation=excitation), x)
    w = get_parameter_values(attention)
    hidden = (x.asnumpy().max(axis=(2, 3)) @ w["1.weight"].T + w["1.bias"]).clip(0)
    assert_close(attention(x), function(hidden @ w["3.weight"].T + w["3.bias"]))


@pytest.mark.parametrize(("channels", "size"), [(16, 3), (64, 3), (256, 5), (2048, 7)])
def test_eca_correlates_neighbouring_averages(channels, size):
    x = create_random_tensor(2, channels, 3, 2)
    eca = randomize_parameters(ECA(channels), x)
    kernel = get_parameter_values(eca)["conv.weight"].ravel()
    sums = np.array([np.correlate(means, kernel, "same") for means in x.asnumpy().mean(axis=(2, 3))])
    assert len(kernel) == size
    assert_close(eca(x), 1 / (1 + np.exp(-sums)))


def test_the_forward_shows_the_blogs_steps_in_order():
    source = inspect.getsource(SEResidual.hybrid_forward)
    steps = [
        "self.conv1(X)",
        "self.conv2(Y)",
        "W = self.weight(Y)",
        "self.conv3(X)",
        "F.broadcast_mul(Y, F.reshape(W",
        "return",
    ]
    assert sorted(steps, key=source.index) == steps


@pytest.mark.parametrize("hybridized", [False, True])
@pytest.mark.parametrize(
    "create_block",
    [
        lambda: SEResidual(8, True, 2),
        lambda: SEResidual(4, gate=ECA, preact=True),
        lambda: Residual(4),
        lambda: Attention(4, excitation="hard_sigmoid"),
        lambda: SqueezeExcitation(4),
        lambda: get_model("se_resnet50", 3, 4, depths=(1, 1, 1, 1)),
        lambda: get_model("mobilenetv3_small", 3, 4),
    ],
)
def test_blocks_accept_numpy_arrays_after_set_np(create_block, hybridized, tmp_path):
    def compute_output_and_gradient(block, x):
        x.attach_grad()
        with mx.autograd.record():
            y = block(x)
        y.backward()
        return y.asnumpy(), x.grad.asnumpy()

    x = create_random_tensor(3, 4, 40, 40)
    block = randomize_parameters(create_block(), x)
    block.save_parameters(f"{tmp_path}/parameters")
    expected = compute_output_and_gradient(block, x)
    mx.npx.set_np()
    try:
        block = create_block()
        block.load_parameters(f"{tmp_path}/parameters")
        block.hybridize(hybridized)
        actual = compute_output_and_gradient(block, mx.np.array(x.asnumpy()))
    finally:
        mx.npx.reset_np()
    for actual_values, expected_values in zip(actual, expected):
        assert_close(actual_values, expected_values, 2e-2)
