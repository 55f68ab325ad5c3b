"""HTML and SVG elements. Every string is escaped, unless this module made it."""

from minimr.terminal import inert

# The last two are not characters in XML.
_ESCAPES = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "\ufffe": "\\ufffe", "\uffff": "\\uffff"}
)


class Markup(str):
    """Text that is safe to put in a document as it is."""


def _escaped(content: object) -> str:
    return content if isinstance(content, Markup) else inert(str(content)).translate(_ESCAPES)


def element(name: str, /, *children: str, **attributes: object) -> Markup:
    """`class_` stands for the attribute class, and `font_size` for font-size."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(round(value, 2) if isinstance(value, float) else value)}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{pairs}>{''.join(map(_escaped, children))}</{name}>")
