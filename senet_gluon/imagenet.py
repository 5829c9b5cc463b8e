"""ImageNet's 1,000 classes. The ids and names are WordNet's, from Princeton University."""

from functools import cache
from pathlib import Path


@cache
def get_imagenet_classes() -> dict[str, str]:
    """Each WordNet id with its label, in the order of the logits. No two labels are the same."""
    lines = Path(__file__).with_name("imagenet.tsv").read_text("utf-8").splitlines()
    return dict(line.split("\t") for line in lines)
