"""A user's type checker sees each public name's real type."""

import sys
from dataclasses import fields

import senet_gluon
from senet_gluon.models.mobilenet import MobileNetConfig
from senet_gluon.models.registry import ModelOptions
from senet_gluon.models.resnet import ResNetConfig
from senet_gluon.training.options import RecipeOptions
from senet_gluon.training.recipe import Recipe
from tests.helpers import ROOT, run


def test_no_public_name_is_any(tmp_path):
    lines = [f"reveal_type(sg.{name})" for name in senet_gluon.__all__]
    lines += ['reveal_type(sg.evaluate("run")["top1"])', 'sg.load("run", runtime="tvm")', "sg.no_such_name"]
    lines += ['sg.train("photos", epoch=3)']
    (tmp_path / "user.py").write_text("import senet_gluon as sg\n" + "\n".join(lines))
    options = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    report = run(
        sys.executable, "-m", "mypy", *options, "user.py", cwd=tmp_path, env={"MYPYPATH": str(ROOT)}
    ).stdout
    assert report.count('Revealed type is "def ') + report.count('"Overload(') == len(senet_gluon.__all__), (
        report
    )
    assert 'float"' in report and '"runtime"' in report and "no_such_name" in report and '"epoch"' in report


def test_the_typed_options_are_the_real_ones():
    assert {field.name for field in fields(Recipe)} - RecipeOptions.__annotations__.keys() == {
        "optimizer",
        "precision",
        "pretrained",
    }
    structure = {field.name for spec in (ResNetConfig, MobileNetConfig) for field in fields(spec)}
    assert ModelOptions.__annotations__.keys() == structure - {"family"}
