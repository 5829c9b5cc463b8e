"""Print docs/api.md: each public name's signature and docstring, as pydoc extracts them."""

import inspect
import pydoc
import re
from typing import get_args, is_typeddict

import senet_gluon
from senet_gluon.audit.findings import DataAudit
from senet_gluon.classifier.classifier import Prediction


def list_keyword_groups(options):
    """A TypedDict and its bases."""
    bases = [
        group for base in options.__orig_bases__ if is_typeddict(base) for group in list_keyword_groups(base)
    ]
    return list(dict.fromkeys([options, *bases]))


def describe_keywords(options):
    summary, *entries = pydoc.getdoc(options).replace("\n\n", "\n").splitlines()
    descriptions = dict(entry.split(": ", 1) for entry in entries)
    inherited = {name for base in list_keyword_groups(options)[1:] for name in base.__annotations__}
    rows = [
        f"| `{name}` | {descriptions[name]} |" for name in options.__annotations__ if name not in inherited
    ]
    return [f"### {options.__name__}", summary, "\n".join(["| Keyword | Meaning |", "|---|---|", *rows])]


def describe_callable(title, value, all_groups):
    """Annotations are left out, since their text differs between Python versions."""
    parameters, groups = [], []
    for parameter in inspect.signature(value).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD and get_args(parameter.annotation):
            groups = list_keyword_groups(get_args(parameter.annotation)[0])
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty))
    all_groups.update(groups)
    signature = re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", str(inspect.Signature(parameters)))
    links = ", ".join(f"[{group.__name__}](#{group.__name__.lower()})" for group in groups)
    return [f"`{title}{signature}`", pydoc.getdoc(value), links and f"Keywords: {links}."]


def build_reference():
    values, groups = {name: getattr(senet_gluon, name) for name in senet_gluon.__all__}, set()
    parts = ["# API reference", "`scripts/build_reference.py` generates this page from the docstrings."]
    for name, value in sorted((values | {"Prediction": Prediction, "DataAudit": DataAudit}).items()):
        parts.append(f"## {name}")
        parts += [pydoc.getdoc(value)] if name == "SenetError" else describe_callable(name, value, groups)
        for member, function in vars(value).items() if inspect.isclass(value) else ():
            if inspect.isfunction(function) and function.__doc__ and not member.startswith(("_", "hybrid_")):
                parts += describe_callable(f"{name}.{member}", function, groups)
    parts.append("## Keywords")
    for group in sorted(groups, key=lambda group: group.__name__):
        parts += describe_keywords(group)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    print(build_reference(), end="")
