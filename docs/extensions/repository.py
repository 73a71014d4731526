"""Makes the links that lead out of docs/ work in the site: each example becomes a page."""

from pathlib import Path

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.parsers import Parser


class Listing(Parser):
    supported = ("python",)

    def parse(self, text: str, document: nodes.document) -> None:
        name = Path(document["source"]).relative_to(document.settings.env.srcdir).as_posix()
        code = nodes.literal_block(text, text, language="python")
        document += nodes.section("", nodes.title(text=name), code, ids=[nodes.make_id(name)])


def prepare_links(app: Sphinx, document: nodes.document) -> None:
    page = Path(document["source"])
    if page.is_relative_to(app.srcdir / "examples"):
        app.env.metadata[app.env.docname]["orphan"] = True  # reached by links, not by the navigation
    for link in list(document.findall(pending_xref)):
        # A site cannot show a folder, so only the link's text stays.
        if link["reftype"] == "myst" and not link["refdomain"] and (page.parent / link["reftarget"]).is_dir():
            link.replace_self(link.children)


def setup(app: Sphinx) -> None:
    app.add_source_suffix(".py", "python")
    app.add_source_parser(Listing)
    app.connect("doctree-read", prepare_links)
