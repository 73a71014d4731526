"""Fits autodoc to the package, and fails the build if a name in tests/public_api.txt is not explained."""

import re
from importlib import import_module

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.ext.autodoc.mock import mock
from sphinx.pycode import ModuleAnalyzer
from sphinx.util import logging
from sphinx.util.inspect import signature as signature_of
from sphinx.util.inspect import stringify_signature

# A value has no __doc__ of its own, so its docstring is read from the source that defines it.
VALUES = {
    "aiocoll.ANY": "aiocoll._collectives.wildcards",
    "aiocoll.NOBODY": "aiocoll._collectives.wildcards",
    "aiocoll.Op": "aiocoll._collectives.operators",
}
MADE_BY_AIOCOLL = ("Context", "Group", "Operation", "ReshardPlan", "Span", "Store", "StoreServer", "Stream")


def docstring(app: Sphinx, what: str, name: str, value: object, options: object, lines: list[str]) -> None:
    if name in VALUES:
        lines[:] = ModuleAnalyzer.for_module(VALUES[name]).find_attr_docs()["", name.rpartition(".")[2]]


def signature(
    app: Sphinx, what: str, name: str, value: object, options: object, text: str | None, returns: str | None
) -> tuple[str, str | None] | None:
    if not text:
        return None
    if what == "exception" or (what == "class" and name.endswith(MADE_BY_AIOCOLL)):
        return "", None
    if what == "class" and text == "(*args, **kwargs)":  # that of a mocked base
        text = stringify_signature(signature_of(value.__init__, bound_method=True), show_annotation=False)
    return re.sub(r"<module '(\w+)'.*?>", r"\1", text), returns


def skip(app: Sphinx, what: str, name: str, value: object, skipped: bool, options: object) -> bool | None:
    """A named tuple's fields are explained in the docstring of their class."""
    return True if str(getattr(value, "__doc__", "")).startswith("Alias for field number") else None


def look_in_aiocoll(
    app: Sphinx, env: BuildEnvironment, link: addnodes.pending_xref, text: nodes.Element
) -> nodes.reference | None:
    """So that `PeerLostError` is a link on the pages of other modules too."""
    if link["refdomain"] != "py":
        return None
    target = f"aiocoll.{link['reftarget']}"
    return env.domains.python_domain.resolve_xref(env, link["refdoc"], app.builder, "obj", target, link, text)


def check_entries(app: Sphinx, env: BuildEnvironment) -> None:
    explained = {
        anchor
        for page in env.found_docs
        if page.startswith("docs/reference/")
        for entry in env.get_doctree(page).findall(addnodes.desc)
        if any(isinstance(part, nodes.paragraph) and not is_bases(part) for part in entry[-1])
        for anchor in entry[0]["ids"]
    } | set(env.domains.python_domain.modules)
    pinned = (app.srcdir / "tests/public_api.txt").read_text()
    for name in re.findall(r"^(?:# |class )?(aiocoll\.[\w.]+)", pinned, re.MULTILINE):
        if name.removesuffix(".__init__") not in explained:
            logging.getLogger(__name__).warning("%s has no entry in the reference, or no docstring", name)


def is_bases(paragraph: nodes.paragraph) -> bool:
    return paragraph.astext().startswith("Bases: ")


def import_integrations() -> None:
    """Import them over mocks, so that the build is the same with and without their libraries."""
    with mock(["distributed", "ray", "torch", "torchft"]):
        import_module("torch").__version__ = (2, 14)  # the backend compares it at import
        for name in ("dask", "ray", "torch", "torchft"):
            import_module(f"aiocoll.{name}")


def setup(app: Sphinx) -> None:
    import_integrations()
    app.connect("autodoc-process-docstring", docstring)
    app.connect("autodoc-process-signature", signature)
    app.connect("autodoc-skip-member", skip)
    app.connect("missing-reference", look_in_aiocoll)
    app.connect("env-check-consistency", check_entries)
