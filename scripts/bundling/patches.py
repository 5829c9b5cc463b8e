"""Source changes that make MXNet and GluonCV run on NumPy 2 and current Python. NOTICE summarizes them."""

import io
import re
import tokenize
from pathlib import Path
from typing import NamedTuple

_CHANGE_NOTICE = "\n# Modified by senet_gluon. See NOTICE in the directory that contains this package.\n"
_NUMPY = r"(?<![\w.])(?:np|_np|onp|numpy)\."


class Patch(NamedTuple):
    path_pattern: str
    pattern: str
    replacement: str


PATCHES = [
    # Aliases that NumPy removed.
    Patch("**/*.py", _NUMPY + r"(bool|int|float)\b", r"\1"),
    Patch("**/*.py", _NUMPY + r"(?:Inf|PINF)\b", 'float("inf")'),
    Patch("**/*.py", _NUMPY + r"NINF\b", 'float("-inf")'),
    Patch("**/*.py", _NUMPY + r"(?:NAN|NaN)\b", 'float("nan")'),
    Patch("**/*.py", _NUMPY + r"PZERO\b", "0.0"),
    Patch("**/*.py", _NUMPY + r"NZERO\b", "-0.0"),
    Patch("**/*.py", _NUMPY + r"compat\.basestring", "str"),
    Patch("mxnet/recordio.py", r"\.tostring\(", ".tobytes("),
    # Many projects set np.bool = bool ahead of `import mxnet`, which breaks NumPy 2's own submodules.
    Patch(
        "mxnet/__init__.py",
        r"from \.context import",
        r"import numpy as _numpy\nif hasattr(_numpy, 'trapezoid'):\n    _numpy.bool = _numpy.bool_\n\g<0>",
    ),
    # Functions that NumPy removed. The financial ones have only raised an error since NumPy 1.20.
    Patch("mxnet/numpy/fallback.py", r"(?m)^.*\b(?:mirr|npv|pmt|ppmt|pv|rate)\b.*\n", ""),
    Patch(
        "mxnet/numpy/fallback.py",
        r"alltrue = onp.alltrue",
        "def alltrue(*args, **kwargs):\n    return onp.all(*args, **kwargs)",
    ),
    Patch(
        "mxnet/numpy/fallback.py",
        r"in1d = onp.in1d",
        "def in1d(ar1, *args, **kwargs):\n    return onp.isin(ar1, *args, **kwargs).reshape(-1)",
    ),
    Patch("mxnet/numpy/fallback.py", r"msort = onp.msort", "def msort(a):\n    return onp.sort(a, axis=0)"),
    Patch("mxnet/numpy/fallback.py", r"onp\.trapz", 'getattr(onp, "trapezoid", None) or onp.trapz'),
    Patch(
        "mxnet/numpy_dispatch_protocol.py",
        r"if len\(strs\) == 1:",
        r"if not hasattr(_np, strs[0]):\n            continue\n        \g<0>",
    ),
    # Operator attributes are passed as text, and NumPy 2 prints a tuple of its scalars as (np.int64(3),).
    Patch("mxnet/base.py", r"\[s\.encode\('utf-8'\) for s in strings\]", "[*map(_encode_value, strings)]"),
    Patch(
        "mxnet/base.py",
        r"\nimport numpy as _np\n",
        r"""\g<0>
_NUMPY_SCALAR = re.compile(r"np\\.(?:u?int|float)\\d+\\(([^()]*)\\)")

def _encode_value(text):
    return (_NUMPY_SCALAR.sub(r"\\1", text) if "np." in text else text).encode("utf-8")

""",
    ),
    # Removed from Python and Pillow.
    Patch(
        "**/*.py",
        r"from distutils\.version import (\w+)",
        r"from packaging.version import Version as \1",
    ),
    Patch("gluoncv/**/*.py", r"collections\.Iterable", "collections.abc.Iterable"),
    Patch("gluoncv/**/*.py", r"Image\.ANTIALIAS", "Image.LANCZOS"),
    # From Python 3.14 the default start method pickles the dataset, which fails for a lambda transform.
    Patch(
        "**/dataloader.py",
        r"multiprocessing\.(Pool|Process)\(",
        r'multiprocessing.get_context("fork").\1(',
    ),
    Patch("mxnet/gluon/data/dataloader.py", r"get_context\(\)", 'get_context("fork")'),
    # GluonCV would import PyTorch, and raise for any version from 2.0.
    Patch("gluoncv/__init__.py", r"(?s)try:\n    _require_pytorch_version.*?pass\n", ""),
    # A third of the import time: scipy.stats, and wrappers for operators that only autograd calls.
    Patch("mxnet/contrib/quantization.py", r"(?s)try:\n    from scipy import stats.*?stats = None\n", ""),
    Patch("mxnet/contrib/quantization.py", r"(?s)    if stats is None:.*?\)\n", ""),
    Patch("mxnet/test_utils.py", r"import scipy\.stats as ss", "import scipy as ss"),
    Patch("mxnet/test_utils.py", r"ss\.chisquare", "ss.stats.chisquare"),  # SciPy imports it on first use
    Patch("mxnet/base.py", r"if not _is_np_op\(op_name\)", r"\g<0> and not op_name.startswith('_backward')"),
    # Python warns about these comparisons.
    Patch("**/*.py", r"""(?m)^([^#"'\n]*) is (?=\d|["']\w+["'][:)])(?=.*:$)""", r"\1 == "),
    Patch("mxnet/tools/**/*.py", r" is not ''", " != ''"),
]


def escape_backslashes(source: str) -> str:
    """Double each backslash that starts an invalid escape sequence, which is a SyntaxWarning."""

    def escape(match: re.Match[str]) -> str:
        return match[0] if match[1] in "\n\\'\"abfnrtv01234567xNuU" else "\\" + match[0]

    if "\\" not in source:
        return source
    offsets = [0]
    for line in io.StringIO(source):
        offsets.append(offsets[-1] + len(line))
    pieces, position = [], 0
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.STRING and not re.match(r"(?i)b?r", token.string):
            start = offsets[token.start[0] - 1] + token.start[1]
            pieces += [source[position:start], re.sub(r"(?s)\\(.)", escape, token.string)]
            position = start + len(token.string)
    return "".join([*pieces, source[position:]])


def apply_patches(bundle: Path) -> None:
    originals = {path: path.read_text("utf-8") for path in bundle.rglob("*.py")}
    sources = {path: escape_backslashes(source) for path, source in originals.items()}
    for patch in PATCHES:
        match_count = 0
        for path in bundle.glob(patch.path_pattern):
            sources[path], count = re.subn(patch.pattern, patch.replacement, sources[path])
            match_count += count
        if not match_count:
            raise RuntimeError(f"{patch} matches nothing.")
    for path, source in sources.items():
        if source != originals[path]:
            path.write_text(source + _CHANGE_NOTICE, "utf-8")
