"""The README and the pages under docs/, parsed."""

from markdown_it import MarkdownIt

from support.commands import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text())
