"""Sphinx's settings for `make docs`, which builds the manual and the reference into one site.

The source folder is the repository's root, so that a relative link means the same here as on GitHub.
"""

import sys
from pathlib import Path

import aiocoll

sys.path.insert(0, str(Path(__file__).with_name("extensions")))

project = html_title = "aiocoll"
release = aiocoll.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "public_names", "repository"]

root_doc = "docs/index"
include_patterns = ["README.md", "docs/**.md", "docs/**.rst", "examples/**.md", "examples/**.py"]
exclude_patterns = [".*", "build"]  # not even searched
myst_heading_anchors = 6
smartquotes_action = "D"  # dashes only: curly quotes would spoil a string that is copied

default_role = "py:obj"  # `name` in a docstring is code, and a link if the name has an entry
autodoc_default_options = {"members": True}
autodoc_member_order = "alphabetical"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"  # a call has up to five overloads; its docstring says the same in words
napoleon_numpy_docstring = napoleon_attr_annotations = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_copy_source = html_show_copyright = False
