"""The notebooks, the manual's Python examples and the benchmark command all run."""

import importlib
import re
import sys

import nbformat
import pytest
from nbclient import NotebookClient
from PIL import Image

import senet_gluon
from senet_gluon import export, load, load_data
from senet_gluon.data.sources import SAMPLE
from senet_gluon.training.options import FitOptions, TrainOptions
from tests.helpers import ROOT, get_photo_path, run_checked, run_python, write_image_directory

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
STANDALONE = "# Nothing of ours is needed."


def examples(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page], re.S)


@pytest.mark.parametrize("name", ["senet", "fine_tune"])
def test_notebook(name, request, tmp_path):
    if name == "fine_tune":
        request.getfixturevalue("hub")
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    assert notebook.cells[-1].outputs, "commit the notebook with its outputs"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert "Bag" in str(notebook.cells[-1].outputs) or "Trouser" in str(notebook.cells[-1].outputs)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_examples(page, request, tmp_path, monkeypatch):
    code = "\n".join(example for example in examples(page) if STANDALONE not in example)
    if "timm/" in code:
        request.getfixturevalue("hub")
    monkeypatch.chdir(tmp_path)
    write_image_directory(tmp_path / "photos")
    (tmp_path / "cat.png").symlink_to(get_photo_path("chelsea.png"))
    if "runs/run-1" in code:
        (tmp_path / "runs").mkdir()
        (tmp_path / "runs/run-1").symlink_to(request.getfixturevalue("trained"))
    exec(compile(code, page, "exec"), {})


def test_each_format_runs_with_nothing_of_ours(trained, tmp_path):
    image = Image.fromarray(load_data().val.store[2, :, :, 0])
    image.save(tmp_path / "cat.png")
    symbol, onnx = (example for example in examples("deployment.md") if STANDALONE in example)
    for name, code, options in [
        ("symbol", symbol, {}),
        ("int8", symbol, {"int8": SAMPLE}),
        ("onnx", onnx, {"format": "onnx"}),
    ]:
        export(trained, tmp_path / name, **options)
        code = re.sub('"export(-onnx)?/', f'"{name}/', code)
        blocked = "import sys; sys.modules['senet_gluon'] = None\n"
        assert run_python(blocked + code, cwd=tmp_path).strip() == load(trained).predict(image).label


def test_the_benchmarks_start():
    assert "inference" in run_checked(sys.executable, "-m", "benchmarks", "--help", cwd=ROOT).stdout
    for file in set(ROOT.glob("benchmarks/[a-z]*.py")) - set(
        ROOT.glob("benchmarks/*_peer.py")
    ):  # those need timm
        importlib.import_module(f"benchmarks.{file.stem}")
        for module, name in re.findall(r'create_contender\(\s*"(\w+)\.(\w+)"', file.read_text()):
            assert hasattr(importlib.import_module(f"benchmarks.{module}"), name)
    importlib.import_module("benchmarks.step").create_step(
        "se_resnet_small", (2, 1, 8, 8), accelerated=True
    )()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    directory = ROOT if page == "README.md" else ROOT / "docs"
    for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = directory / (file or page)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_reference_is_current_and_the_manual_has_every_keyword():
    assert run_checked(sys.executable, ROOT / "scripts/build_reference.py").stdout == PAGES["api.md"]
    assert all(getattr(senet_gluon, name).__doc__ for name in senet_gluon.__all__)
    manual = "".join(text for page, text in PAGES.items() if page != "api.md").replace("-", "_")
    keywords = FitOptions.__annotations__.keys() | TrainOptions.__annotations__.keys()
    assert [name for name in sorted(keywords) if not re.search(rf"(`|__){name}\b", manual)] == []
