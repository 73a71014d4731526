import re
from collections import Counter
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest

from support.manual import PAGES, blocks


def anchors(page):
    """As GitHub makes them from headings."""
    seen = Counter()
    for opening, heading in pairwise(blocks(page)):
        if opening.type == "heading_open":
            text = "".join(part.content for part in heading.children if part.type in ("text", "code_inline"))
            slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def broken_links(page):
    for part in (part for block in blocks(page) for part in block.children or ()):
        link = part.attrGet("href") or part.attrGet("src")
        if link and not (url := urlsplit(link)).scheme:
            target = page.parent / unquote(url.path) if url.path else page
            anchor = unquote(url.fragment) if target.suffix == ".md" else ""
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# The `a.b` call, again\n## Twice\n## Twice\n```\n# Code\n```")
    good = ["other.md", "other.md#the-ab-call-again", "other.md#twice-1", "#top", "."]
    bad = ["gone.md", "other.md#code", "other.md#twice-2", "#twice"]
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n| a |\n| - |\n" + "".join(f"| [x]({to}) |\n" for to in good + bad) + "\n![](a.png)"
    )
    assert list(broken_links(page)) == [*bad, "a.png"]
