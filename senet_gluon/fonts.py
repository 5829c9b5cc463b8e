"""Font selection for class names in any script."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import matplotlib
from matplotlib import font_manager

from senet_gluon.errors import escape_control_characters


class FontSelector:
    """The installed fonts that have the characters of some texts. matplotlib's own has no Chinese."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._missing = {ord(character) for text in texts for character in escape_control_characters(text)}
        self._families: list[str] = []
        self._take(font_manager.findfont("DejaVu Sans"))
        for path in (
            sorted(font_manager.findSystemFonts(), key=lambda p: ("Regular" not in p, p))
            if self._missing
            else ()
        ):
            if self._missing:
                self._take(path)

    def _take(self, path: str) -> None:
        try:
            font = font_manager.get_font(path)
            if found := self._missing & font.get_charmap().keys():
                font_manager.fontManager.addfont(path)
                self._families.append(font.family_name)
                self._missing -= found
        except (OSError, RuntimeError, NotImplementedError):  # a font that matplotlib can't use
            pass

    def label(self, text: str, number: int, max_count: int = 24) -> str:
        """A class's name, shortened, or its number if no installed font can draw it."""
        text = escape_control_characters(text)
        if self._missing.intersection(map(ord, text)):
            return f"class {number}"
        return text if len(text) <= max_count else text[: max_count - 3] + "..."

    @contextmanager
    def apply_fonts(self) -> Iterator[None]:
        families = list(dict.fromkeys(["DejaVu Sans", *self._families]))
        with matplotlib.rc_context({"font.family": families, "text.parse_math": False}):
            yield
