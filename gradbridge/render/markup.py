"""The one way in which text from a report enters the page."""

from __future__ import annotations

from html import escape

from gradbridge.render.text import visible


def tag(name: str, content: str, classes: str = "", **attributes: str) -> str:
    given = {"class": classes, **attributes}
    listed = "".join(f' {key}="{escape(visible(value))}"' for key, value in given.items() if value)
    return f"<{name}{listed}>{escape(visible(content))}</{name}>"
