"""Old checkpoints come in, timm directories go out, and a model can be looked into."""

import json

import numpy as np
import pytest
from PIL import Image

from senet_gluon import (
    Classifier,
    Preprocessing,
    SenetError,
    add_se,
    evaluate,
    export,
    get_model,
    import_gluoncv,
    import_symbol,
    load,
    train,
)
from senet_gluon.runtime import mx, nn
from tests.helpers import (
    COMMAND,
    assert_close,
    create_color_dataset,
    create_random_tensor,
    create_small_classifier,
    randomize_parameters,
    run_checked,
    write_image_directory,
)

IMAGES = create_color_dataset(4, 16)[0]
MEAN = (104, 117, 123)


def module_checkpoint(prefix, norm_first):
    data = mx.sym.var("image")
    data = mx.sym.BatchNorm(data, name="bn") if norm_first else data
    maps = mx.sym.Activation(
        mx.sym.Convolution(data, num_filter=8, kernel=(3, 3), name="conv"), act_type="relu"
    )
    pooled = mx.sym.Flatten(mx.sym.Pooling(maps, global_pool=True, pool_type="avg"))
    module = mx.mod.Module(
        mx.sym.SoftmaxOutput(mx.sym.FullyConnected(pooled, num_hidden=3), name="softmax"), ["image"]
    )
    module.bind([("image", (4, 3, 16, 16))], [("softmax_label", (4,))], for_training=False)
    for epoch in (9, 10):
        module.init_params(mx.init.Normal(0.03), force_init=True)
        module.save_checkpoint(str(prefix), epoch)
    return module


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_bgr_module_checkpoint_predicts_takes_gates_fine_tunes_and_exports(norm_first, tmp_path):
    module = module_checkpoint(tmp_path / "old", norm_first)
    (tmp_path / "labels.txt").write_bytes(b"\xef\xbb\xbfa\r\nb\r\nc\r\n\r\n")
    options = [
        "--size",
        16,
        "--mean",
        "104,117,123",
        "--crop",
        1,
        "--bgr",
        "--labels",
        "labels.txt",
        "--out",
        "m",
    ]
    run_checked(*COMMAND, "import", "old-symbol.json", *options, cwd=tmp_path)
    expected = module.predict(mx.nd.array((IMAGES[..., ::-1] - np.array(MEAN)).transpose(0, 3, 1, 2)))
    for directory in (tmp_path / "m", export(tmp_path / "m", tmp_path / "onnx", format="onnx")):
        predictions = load(directory).predict(IMAGES)
        assert_close(
            [[p.probabilities[p.labels.index(label)] for label in "abc"] for p in predictions], expected
        )
    tuned, _ = train(create_color_dataset(60, 16), weights=tmp_path / "m", with_se=True, out=tmp_path / "run")
    # Without BatchNorm, tuning on these raw pixels diverges, and three images are too few to show it.
    assert evaluate(tuned, create_color_dataset(90, 16, seed=1))["top1"] > 0.9


def test_gluoncvs_channels_last_export_brings_its_own_normalization(tmp_path):
    model = create_small_classifier()
    import_gluoncv().utils.export_block(
        str(tmp_path / "net"), model.net, (16, 16, 3), preprocess=True, layout="HWC"
    )
    imported = import_symbol(tmp_path / "net-symbol.json", Preprocessing(16, 16, (0,) * 3, (1,) * 3))
    assert imported.preprocessing.mean == pytest.approx((123.675, 116.28, 103.53), rel=1e-4)
    x = create_random_tensor(2, 3, 16, 16)
    assert_close(imported.logits(x), model.logits(x))
    with pytest.raises(SenetError, match="3 outputs, but there are 2"):
        import_symbol(tmp_path / "net", imported.preprocessing, ["a", "b"])


def test_a_saved_model_of_ours_comes_back_as_its_block_unless_it_was_changed(tmp_path):
    model, x = create_small_classifier(), create_random_tensor(2, 3, 16, 16)
    model.save(tmp_path / "a")
    load(tmp_path / "a").save(tmp_path / "b")
    net = load(tmp_path / "b").net
    assert_close(net.output(net.features(x)), model.net(x))
    model.net.features.add(nn.Activation("tanh"))
    model.save(tmp_path / "c")
    assert_close(load(tmp_path / "c").net(x), model.net(x))


def test_embed_and_explain_match_the_block(tmp_path):
    model = create_small_classifier()
    x = mx.nd.array(model.preprocessing.normalise(IMAGES))
    assert_close(model.embed(IMAGES), model.net.features(x))
    assert model.embed(IMAGES[0]).shape == (1, 16)
    maps, weight = model.net.features[:-2](x[:1]).asnumpy()[0], model.net.output.weight.data().asnumpy()
    for index, label in enumerate(model.labels):
        cam = np.einsum("c,chw->hw", weight[index], maps)
        cam = cam.clip(0) if cam.max() > 0 else cam - cam.min()
        expected = np.asarray(Image.fromarray(cam).resize((16, 16), Image.BILINEAR))
        assert_close(model.explain(IMAGES[0], label), expected / expected.max(), 1e-3)
    model.save(tmp_path / "m")
    run_checked(
        *COMMAND,
        "explain",
        tmp_path / "m",
        write_image_directory(tmp_path / "photos", 2),
        "--out",
        tmp_path / "maps",
    )
    assert [Image.open(path).size for path in sorted((tmp_path / "maps").iterdir())] == [(448, 448)] * 2


def wrap(net):
    return Classifier(net, list("abc"), Preprocessing(32, 32, (120,) * 3, (60,) * 3, 0.9))


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("resnet18", "resnet18"),
        ("se_resnet18", "seresnet18"),
        ("add_se", "seresnet18"),
        ("mobilenetv3_small", "mobilenetv3_small_100"),
    ],
)
def test_a_timm_export_loads_back(name, architecture, tmp_path):
    x = create_random_tensor(2, 3, 32, 32)
    net = (
        add_se(randomize_parameters(get_model("resnet18", 3), x), x)
        if name == "add_se"
        else get_model(name, 3)
    )
    model = wrap(randomize_parameters(net, x))
    loaded = load(export(model, tmp_path, format="timm"))
    assert json.loads((tmp_path / "config.json").read_text())["architecture"] == architecture
    assert loaded.labels == model.labels and loaded.preprocessing.mean == pytest.approx(
        model.preprocessing.mean
    )
    assert_close(loaded.logits(x), net(x))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("se_resnet20", {}, "no architecture"), ("se_resnet18", {"reduction": 2}, "hidden units")],
)
def test_what_timm_cannot_express_gets_the_reason(name, options, message, tmp_path):
    with pytest.raises(SenetError, match=message):
        export(
            wrap(randomize_parameters(get_model(name, 3, **options), create_random_tensor(1, 3, 32, 32))),
            tmp_path / "e",
            format="timm",
        )
