"""HTML in which all is text, unless it was built here."""

import base64
import html
import io
from collections.abc import Iterable

from PIL import Image

from latentcache._util import text
from latentcache._util.types import Array

_EMPTY = {"img", "meta", "br"}
_LONGEST_SIDE = 256


class Html(str):
    __slots__ = ()


Content = str | None | Iterable["Content"]


def tag(name: str, /, *children: Content, **attributes: object) -> Html:
    """In an attribute's name, `_` stands for `-`, and is dropped from its end."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>" + ("" if name in _EMPTY else f"{_join(children)}</{name}>"))


def picture(pixels: Array, **attributes: object) -> Html:
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(buffer, "PNG")
    content = base64.b64encode(buffer.getvalue()).decode()
    return tag("img", src=f"data:image/png;base64,{content}", **attributes)


def _join(content: Content) -> str:
    if content is None or isinstance(content, Html):
        return content or ""
    return _escape(content) if isinstance(content, str) else "".join(map(_join, content))


def _escape(words: str) -> str:
    return html.escape(text.printable(words))
