"""The pages of the manual, and the fenced snippets in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def snippets(page):
    """Each one's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def snippet(page, language, holding=""):
    (text,) = (text for kind, text in snippets(page) if kind == language and holding in text)
    return text


def run_snippet(page, **names):
    """Runs the page's Python with these names given, and returns all names afterwards."""
    exec(compile(snippet(page, "python"), page, "exec"), names)
    return names
