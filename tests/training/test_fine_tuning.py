"""The head first, then the last stage on kept maps; and other people's losses, optimizers and freezes."""

import numpy as np
import pytest
from scipy.optimize import minimize

from senet_gluon import (
    Callback,
    Classifier,
    Preprocessing,
    SenetError,
    evaluate,
    fit,
    load,
    record_gates,
    se_resnet,
    train,
)
from senet_gluon.backends.compilation import compile_graph
from senet_gluon.backends.runners import InferenceConfig
from senet_gluon.graph.splitting import split_at_frozen
from senet_gluon.graph.tracing import trace
from senet_gluon.models.heads import find_feature_node, find_head, replace_head
from senet_gluon.objective import SINGLE_LABEL
from senet_gluon.runtime import gluon, mx
from senet_gluon.training import feature_cache, logistic_regression, recipe_selection
from senet_gluon.training.early_stopping import should_stop_tuning
from senet_gluon.training.state import Predictions
from tests.helpers import (
    COMMAND,
    assert_close,
    assert_same_weights,
    create_color_dataset,
    create_random_tensor,
    create_small_network,
    get_parameter_values,
    randomize_parameters,
    run_checked,
    run_python,
    write_image_directory,
)

DATA, VAL = create_color_dataset(48, 16), create_color_dataset(30, 16, seed=1)


def backbone():
    net = randomize_parameters(
        se_resnet((1, 1, 1), (8, 16, 16), 10, "small", 4), create_random_tensor(1, 3, 16, 16)
    )
    return Classifier(net, list("abcdefghij"), Preprocessing(16, 16, (120,) * 3, (60,) * 3))


def changed(before, after):
    before, after = get_parameter_values(before), get_parameter_values(after)
    return {name for name in before if not np.array_equal(before[name], after[name])}


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def after_step(self, run):
        return run.step == self.step


@pytest.fixture
def force_partial_fine_tuning(monkeypatch):
    monkeypatch.setattr(recipe_selection, "FULL_FINE_TUNING_MAX_MACS", 0)


@pytest.mark.parametrize("width", [5, 200])
def test_the_convex_fit_finds_the_optimum(width, monkeypatch):
    monkeypatch.setattr(logistic_regression, "_PENALTIES", (1e-2,) * 8)
    random = np.random.default_rng(0)
    features = random.standard_normal((60, width)).astype("f") + 3
    targets = np.eye(3, dtype="f")[features[:, :3].argmax(axis=1)]
    unit = (features - features.mean(0)) / np.sqrt(features.var(0).sum())

    def loss(flat):
        weight, bias = flat[3:].reshape(width, 3), flat[:3]
        return (
            SINGLE_LABEL.compute_losses(unit @ weight + bias, targets).mean() + 1e-2 * (weight**2).sum() / 2
        )

    best = minimize(loss, np.zeros(3 + 3 * width), method="L-BFGS-B").x
    weight, bias = logistic_regression.fit_head(features, targets, SINGLE_LABEL)
    expected = SINGLE_LABEL.compute_probabilities(unit @ best[3:].reshape(width, 3) + best[:3])
    assert_close(SINGLE_LABEL.compute_probabilities(features @ weight.T + bias), expected, 0.03)


def test_the_convex_fit_uses_the_images_beyond_its_basis(monkeypatch):
    random = np.random.default_rng(0)
    causes = random.standard_normal((90, 6)).astype("f")
    features = causes @ random.standard_normal((6, 200)).astype("f")  # which any 20 images span
    targets = np.eye(3, dtype="f")[causes[:, :3].argmax(axis=1)]

    def probabilities():
        weight, bias = logistic_regression.fit_head(features, targets, SINGLE_LABEL)
        return SINGLE_LABEL.compute_probabilities(features @ weight.T + bias)

    monkeypatch.setattr(logistic_regression, "_PENALTIES", (1e-2,) * 8)
    expected = probabilities()
    monkeypatch.setattr(logistic_regression, "_BASIS_IMAGES", 20)
    assert_close(probabilities(), expected, 0.03)


@pytest.mark.parametrize("runtime", ["onnxruntime", "mxnet"])
def test_images_run_in_parallel_keep_their_order(runtime, monkeypatch, caplog):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    model, inputs = backbone(), create_random_tensor(101, 3, 16, 16)
    run = compile_graph(model.weights.get_graph(), InferenceConfig(runtime, parallelize_batches=True))
    assert_close(run(inputs.asnumpy())[0], model.net(inputs).asnumpy())


def test_quick_changes_only_the_head_and_leaves_the_source_alone(tmp_path):
    start = backbone()
    model, directory = train(DATA, val=VAL, model=start, quick=True, out=tmp_path)
    assert changed(start.net, model.net) == {"output.weight", "output.bias"} and len(start.labels) == 10
    assert evaluate(directory, VAL)["top1"] == model.history[-1]["val_top1"] > 0.9


def test_new_gates_move_slowly_on_trained_weights(tmp_path):
    def furthest_gate(name, **options):
        net = randomize_parameters(
            se_resnet((1, 1), (8, 16), 10, "small", None), create_random_tensor(1, 3, 16, 16)
        )
        start = Classifier(net, list("abcdefghij"), Preprocessing(16, 16, (120,) * 3, (60,) * 3))
        model, _ = train(DATA, model=start, with_se=True, epochs=3, out=tmp_path / name, **options)
        inputs = mx.nd.array(model.preprocessing.normalise(VAL[0]))
        return max(np.ptp(gates) for gates in record_gates(model.net, inputs).values())

    assert 0 < furthest_gate("default") < furthest_gate("plain", gate_rate=1) / 3


def test_fit_replaces_the_head_and_tunes_only_the_last_stage(force_partial_fine_tuning, tmp_path):
    start = backbone()
    model = fit(start, DATA, val=VAL, ctx="cpu", early_stopping=False, out=tmp_path)
    moved = changed(start.net, model.net)
    assert {name.split(".")[1] for name in moved if name.startswith("features")} == {"5"}
    assert not [name for name in moved if "running" in name] and evaluate(model, VAL)["top1"] > 0.9
    for net in (model.net, load(tmp_path).net):  # the freeze ends with the run
        assert net.features[0].weight.grad_req == "write" and not net.features[1]._kwargs["use_global_stats"]


@pytest.mark.parametrize("ctx", ["cpu", "cpu:0,1"])
def test_a_resume_and_a_full_cache_change_nothing(ctx, force_partial_fine_tuning, tmp_path, monkeypatch):
    options = {"val": VAL, "epochs": 3, "batch_size": 16, "ctx": ctx}
    uninterrupted = fit(backbone(), DATA, **options)
    assert len(fit(backbone(), DATA, out=tmp_path, callbacks=[StopAt(4)], **options).history) == 2
    assert_same_weights(fit(backbone(), DATA, out=tmp_path, resume=True, **options).net, uninterrupted.net)
    monkeypatch.setattr(feature_cache, "MAX_CACHE_BYTES", 20 * 4 * 16 * 8 * 8)
    inputs = uninterrupted.preprocessing.normalise(VAL[0])
    assert_close(fit(backbone(), DATA, **options).logits(inputs), uninterrupted.logits(inputs), 1e-2)


def test_muon_on_the_last_stage_takes_its_own_rate(force_partial_fine_tuning):
    rates = []
    fit(backbone(), DATA, optimizer="muon", epochs=1, callbacks=[lambda run: rates.append(run.recipe.lr)])
    assert rates == [0.02]


def test_tuning_that_does_harm_is_undone(force_partial_fine_tuning, caplog):
    def negate_head_weights(run):
        run.net.output.weight.data()[:] *= -1
        return False

    model = fit(
        backbone(),
        DATA,
        val=VAL,
        epochs=2,
        lr=1e-9,
        callbacks=[lambda run: run.epoch == 1 and negate_head_weights(run)],
    )
    assert (
        "100% the linear probe's" in caplog.text
        and evaluate(model, VAL)["top1"] == model.scores["top1"] > 0.9
    )


def test_the_result_lies_between_the_probe_and_the_tuned_weights(force_partial_fine_tuning):
    averaged, tuned, probe = (
        get_parameter_values(fit(backbone(), DATA, **options).net)
        for options in ({}, {"interpolate": False}, {"epochs": 0})
    )
    assert not np.array_equal(tuned["output.weight"], probe["output.weight"])
    for name, values in averaged.items():
        assert_close(values, 0.6 * tuned[name] + 0.4 * probe[name])


@pytest.mark.parametrize(("validation_count", "epoch_count"), [(120, 0), (30, 3)])
def test_tuning_stops_when_it_gains_nothing(
    validation_count, epoch_count, force_partial_fine_tuning, tmp_path
):
    options = {"val": create_color_dataset(validation_count, 16, seed=1)}
    model = fit(backbone(), DATA, out=tmp_path, **options)
    assert (model.history[-1]["epoch"], model.scores["top1"]) == (epoch_count, 1)
    assert_same_weights(fit(backbone(), DATA, out=tmp_path, resume=True, **options).net, model.net)
    assert_same_weights(fit(backbone(), DATA, epochs=0, **options).net, model.net)
    for given in ({"epochs": 10}, {"early_stopping": False}):
        assert len(fit(backbone(), DATA, **options, **given).history) == 10


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([0.4, 0.4], False), ([0.4, 0.3, 0.4], True), ([0.3, 0.3, 0.4], False), ([0.7, 0.6, 0.6], False)],
)
def test_tuning_continues_while_it_improves_or_beats_the_probe(scores, expected):
    probe = Predictions(np.eye(2, dtype="f"), np.array([0, 0]))
    assert should_stop_tuning(probe, SINGLE_LABEL, [{"val_top1": score} for score in scores]) == expected


def test_early_stopping_needs_a_probe_and_validation_data():
    with pytest.raises(SenetError, match="early_stopping must be off, since no epochs follow"):
        fit(create_small_network(), DATA, val=VAL, early_stopping=True)
    with pytest.raises(SenetError, match="early_stopping must be off, since there are no held-out"):
        fit(backbone(), DATA, early_stopping=True)


def test_a_frozen_split_keeps_the_squeezes_apart_from_the_features():
    shape = (1, 3, 16, 16)
    graph = trace(replace_head(backbone().net, shape, 3, read_squeezes=True), shape)
    frozen = {name for name in graph.get_parameters() if not name.startswith("output")}
    trainable = split_at_frozen(graph, frozen).trainable
    head, shapes = find_head(trainable), trainable.infer_shapes()
    assert (shapes[find_feature_node(head)], shapes[head.inputs[0]]) == ((1, 16), (1, 16 + 8 + 16 + 16))


def test_pretrained_from_the_command_line(hub, tmp_path):
    photos = write_image_directory(tmp_path / "photos", 30, size=70)
    result = run_checked(
        *COMMAND, "train", photos, "--pretrained", "--quick", "--size", 64, "--out", tmp_path / "run"
    )
    assert "timm/efficientnet_b0" in result.stderr and "Accuracy: 100.00%" in result.stdout
    assert load(tmp_path / "run").weights.get_graph().get_parameters()["output.weight"].shape == (
        3,
        1280 + 8960,
    )


def test_few_photos_get_a_hint_and_train_takes_a_network_and_a_loader(tmp_path, caplog):
    train(create_color_dataset(6, 70), size=16, epochs=1, out=tmp_path / "hint")
    assert caplog.text.count("--pretrained") == 1
    net, loader = create_small_network(), gluon.data.DataLoader(gluon.data.ArrayDataset(*DATA), 8)
    assert train(loader, model=net, epochs=1, out=tmp_path / "own")[0].net is net
    in_pairs = gluon.data.DataLoader(gluon.data.ArrayDataset(*DATA), 2)  # the first batch lacks a class
    assert len(train(in_pairs, epochs=1, out=tmp_path / "built")[0].labels) == 3


@pytest.mark.parametrize(
    ("freeze", "trained"),
    [
        ("features", {"output"}),
        (["features.[0-3]", "output"], {"features.4"}),
        ("all-but-gates", {"features.3", "features.4", "output"}),
    ],
)
def test_freeze_keeps_weights_and_statistics(freeze, trained):
    net, before = (
        randomize_parameters(create_small_network(), create_random_tensor(1, 3, 16, 16)) for _ in range(2)
    )
    fit(net, DATA, epochs=1, freeze=freeze, ctx="cpu")
    moved = changed(before, net)
    assert {name[:10] if name.startswith("features") else "output" for name in moved} == trained
    assert freeze != "all-but-gates" or not [name for name in moved if "bn" in name or "conv" in name]
    with pytest.raises(SenetError, match="matches no parameter"):
        fit(net, DATA, freeze="body")


@pytest.mark.parametrize(
    "name", sorted(set(mx.optimizer.Optimizer.opt_registry) - {"test", "ccsgd", "groupadagrad"})
)
def test_any_optimizer_resumes_exactly(name, tmp_path):
    options = {"optimizer": name, "lr": 1e-3, "epochs": 2, "batch_size": 16, "flip": False, "ctx": "cpu"}
    fit(create_small_network(), DATA, out=tmp_path, callbacks=[StopAt(2)], **options)
    resumed = fit(create_small_network(), DATA, out=tmp_path, resume=True, **options)
    assert_same_weights(resumed.net, fit(create_small_network(), DATA, **options).net)


@pytest.mark.parametrize(
    "loss", [gluon.loss.SoftmaxCrossEntropyLoss(), lambda logits, y: -logits.log_softmax().pick(y)]
)
def test_an_own_loss_and_optimizer_step_as_a_plain_trainer_does(loss):
    def adam():
        return mx.optimizer.Adam(
            lr_scheduler=mx.lr_scheduler.FactorScheduler(1, 0.5), learning_rate=0.01, epsilon=1e-3
        )

    net, reference_net = (
        randomize_parameters(create_small_network(), create_random_tensor(1, 3, 16, 16)) for _ in range(2)
    )
    model = fit(net, DATA, loss=loss, optimizer=adam(), epochs=3, batch_size=48, flip=False, ctx="cpu")
    trainer, x = (
        gluon.Trainer(reference_net.collect_params(), adam()),
        mx.nd.array(model.preprocessing.normalise(DATA[0])),
    )
    for _ in range(3):
        with mx.autograd.record():
            value = loss(reference_net(x), mx.nd.array(DATA[1]))
        value.backward()
        trainer.step(48)
    mx.nd.waitall()
    assert_same_weights(net, reference_net, 1e-3)


@pytest.mark.parametrize(("options", "decay"), [({}, 0), ({"weight_decay": 0.25}, 0.25)])
def test_a_named_optimizer_decays_only_if_asked(options, decay):
    seen = []
    callbacks = [lambda run: seen.append(run.trainer.optimizer.wd)]
    fit(create_small_network(), DATA, optimizer="sgd", epochs=1, flip=False, callbacks=callbacks, **options)
    assert seen == [decay]


def test_muon_is_registered_by_any_block():
    code = "from senet_gluon import Attention\nimport mxnet as mx\n"
    code += "print(type(mx.optimizer.create('muon')).__name__)"
    assert run_python(code).strip() == "Muon"
