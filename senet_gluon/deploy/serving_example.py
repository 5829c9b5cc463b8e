"""example.py, which is written beside an export and runs it without this package."""

import json
from pathlib import Path

from senet_gluon.classifier.manifest import MANIFEST

_TEMPLATES = Path(__file__).with_name("templates")


def write_example(format: str, directory: Path) -> None:
    """The code holds none of the user's text: it reads the labels and the settings from model.json."""
    if format == "timm":
        text = (_TEMPLATES / "timm.txt").read_text()
    else:
        takes_images = json.loads((directory / MANIFEST).read_bytes())["preprocessing"]["takes_images"]
        text = (_TEMPLATES / "example.txt").read_text()
        for marker, name in (("LOAD_NETWORK", format), ("LOAD_INPUT", "image" if takes_images else "array")):
            text = text.replace(f"# {marker}\n", (_TEMPLATES / f"{name}.txt").read_text())
    (directory / "example.py").write_text(text)
