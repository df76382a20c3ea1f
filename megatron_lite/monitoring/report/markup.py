"""Build HTML so that text stays text: every string is escaped, unless this module has made it."""

from collections.abc import Iterable, Sequence
from html import escape


class Markup(str):
    """A string that is HTML already."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """`stroke_width=2` gives `stroke-width="2"`, and `class_` gives `class`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items()
    )
    inner = "".join(child if isinstance(child, Markup) else escape(str(child)) for child in children)
    return Markup(f"<{name}{written}>{inner}</{name}>")


def table(headings: Sequence[object], rows: Iterable[Sequence[object]]) -> Markup:
    head = tag("thead", tag("tr", *(tag("th", heading) for heading in headings)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body), class_="scrolls")
