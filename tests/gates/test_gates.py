import json

import numpy as np
import pytest

from senet_gluon import SenetError, evaluate, load, load_data, record_gates, report_gates
from senet_gluon.gates.plots import plot_class_means
from senet_gluon.gates.statistics import GateStatistics
from senet_gluon.runtime import gluon, mx
from tests.helpers import assert_close, assert_same_weights, create_color_dataset, create_small_classifier
from tests.support.networks import build


def test_recorded_gates_are_those_that_a_hook_sees(tmp_path):
    (net, x), (untouched, _) = build("ours"), build("ours")
    seen = []
    for stage in (3, 4):
        untouched.features[stage][0].weight.register_forward_hook(lambda _, i, out: seen.append(out))
    expected = untouched(x)
    net.hybridize()
    net(x)
    net.export(f"{tmp_path}/m")
    imported = gluon.SymbolBlock.imports(f"{tmp_path}/m-symbol.json", "data", f"{tmp_path}/m-0000.params")
    assert list(record_gates(net, x)) == ["features.3.0", "features.4.0"]
    for block in (net, imported):
        for gates, hooked in zip(record_gates(block, x).values(), seen, strict=True):
            assert_close(gates, hooked)
    assert_same_weights(net, untouched)
    assert_close(net(x), expected)


def test_other_peoples_networks():
    assert [gates.shape for gates in record_gates(*build("gluoncv")).values()] == [(4, 32), (4, 64)]
    with pytest.raises(SenetError, match="no SE gates"):
        record_gates(*build("plain"))


def test_the_reports_numbers(trained, tmp_path):
    report, model, val = report_gates(trained, None, tmp_path), load(trained), load_data().val
    gates = record_gates(model.net, mx.nd.array(model.preprocessing.normalise(val.store)))
    assert_close(
        np.load(tmp_path / "class_means.npz")["features.5.1"][3],
        gates["features.5.1"][val.labels == 3].mean(0),
    )
    # Freeze the last SE block by hand: no weights, and the bias that gives the mean.
    params, mean = model.net._collect_params_with_prefix(), gates["features.5.1"].mean(axis=0)
    params["features.5.1.weight.3.weight"].data()[:] = 0
    params["features.5.1.weight.3.bias"].data()[:] = np.log(mean / (1 - mean))
    assert report.sites[2].frozen_top1 == pytest.approx(evaluate(model)["top1"], abs=0.0011)
    assert json.loads((tmp_path / "gates.json").read_text())["top1"] == evaluate(trained)["top1"]


def test_constant_and_saturated_gates_are_flagged(tmp_path):
    model = create_small_classifier()
    model.net.features[3][0].weight[3].weight.data()[:] = 0
    model.net.features[4][0].weight[3].bias.data()[:] = 30
    report = report_gates(model, create_color_dataset(30), tmp_path)
    assert [se_block.flags for se_block in report.sites] == [["constant"], ["constant", "saturated"]]
    assert report.sites[0].frozen_top1 == report.top1


@pytest.mark.parametrize("fraction", [0, 0.5, 0.9])
def test_class_dependence_is_not_inflated_by_many_small_classes(fraction, tmp_path):
    random, labels = np.random.default_rng(0), np.arange(2000) // 2
    by_class, by_image = random.standard_normal((1000, 8)), random.standard_normal((2000, 8))
    se_block = GateStatistics("$\\se_block", 1000, 8)
    se_block.add(0.5 + 0.1 * (fraction**0.5 * by_class[labels] + (1 - fraction) ** 0.5 * by_image), labels)
    assert se_block.class_dependence == pytest.approx(fraction, abs=0.03)
    plot_class_means([se_block], ["$\\not math$"] * 1000, tmp_path / "plot.png")


@pytest.mark.parametrize(("bias", "flags"), [(0.01, ["constant"]), (-9, ["constant", "saturated"])])
def test_a_tanh_gate_is_saturated_at_its_own_ends(bias, flags, tmp_path):
    model = create_small_classifier(excitation="tanh")
    last = model.net.features[3][0].weight[3]
    last.weight.data()[:], last.bias.data()[:] = 0, bias
    assert report_gates(model, create_color_dataset(30), tmp_path).sites[0].flags == flags
