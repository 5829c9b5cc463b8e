import json

import pytest
from scipy import stats

from senet_gluon import SenetError, compare, load, load_data, record_gates
from senet_gluon.backends.mxnet.training import MxnetTrainingBackend
from senet_gluon.models.initialization import initialize_network
from senet_gluon.runtime import mx
from senet_gluon.training.comparison import Variant, _Result, _summarize_runs
from tests.helpers import (
    create_color_dataset,
    create_random_tensor,
    create_small_network,
    get_parameter_values,
)


def test_variants_are_paired_with_the_baseline_and_finished_runs_are_kept(tmp_path, monkeypatch):
    sample = load_data()
    data = load_data(sample.train.subset(slice(200)), val=sample.val.subset(slice(200)))
    options = {"out": tmp_path, "vary": ["stages=2", "reduction=2"], "seeds": 2, "epochs": 1, "size": 8}
    result = compare(data, **options)
    plain, staged, wide = result.variants
    assert plain.parameters < staged.parameters < wide.parameters
    assert len(record_gates(load(tmp_path / "stages=2/seed-1").net, create_random_tensor(1, 1, 8, 8))) == 2
    assert json.loads((tmp_path / "comparison.json").read_text())["count"] == 200
    assert "reduction=2" in result.table() and (tmp_path / "comparison.png").exists()
    monkeypatch.setattr(MxnetTrainingBackend, "run_step", None)
    assert compare(data, **options) == result


def test_gate_rate_is_varied_on_the_network_with_gates(tmp_path):
    vary, options = ["gate=se", "gate_rate=1"], {"seeds": 1, "epochs": 1, "model": "se_resnet_small"}
    plain, gated, slow = compare(create_color_dataset(48), out=tmp_path, vary=vary, **options).variants
    assert plain.parameters < gated.parameters == slow.parameters


def test_the_interval_is_the_paired_t_tests_but_never_under_the_scoring_noise():
    plain, varied, low_variance = (
        [_Result(score, 1, 1) for score in each]
        for each in ([0.5, 0.6, 0.55], [0.52, 0.6, 0.6], [0.501, 0.601, 0.551])
    )
    found = _summarize_runs("", varied, plain, 10_000)
    low, high = stats.ttest_rel(found.accuracies, [0.5, 0.6, 0.55]).confidence_interval()
    assert (found.difference - found.margin, found.difference + found.margin) == pytest.approx((low, high))
    assert _summarize_runs("", low_variance, plain, 10_000).verdict == "within the noise"


def test_a_difference_inside_its_interval_is_called_noise():
    verdicts = [Variant("", [], 1, 1, gain, 0.01).verdict for gain in (0.009, 0.011, -0.011)]
    assert verdicts == ["within the noise", "better", "worse"]


@pytest.mark.parametrize("vary", ["depth=2", "squeeze=min", "placement=inside", "reduction=x"])
def test_a_mistake_is_found_before_any_training(vary, tmp_path):
    with pytest.raises(SenetError, match=vary.split("=")[0]):
        compare("absent", vary=vary, out=tmp_path)


def test_variants_start_from_the_same_filters():
    nets = create_small_network(), create_small_network(reduction=None)
    for net in nets:
        initialize_network(net, [mx.cpu()], seed=3)
        net(create_random_tensor(1, 3, 8, 8))
    gated, plain = map(get_parameter_values, nets)
    assert all((gated[name] == value).all() for name, value in plain.items())
