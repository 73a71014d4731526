import ast

from support.commands import ROOT


def nodes(path, *kinds):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kinds)]


def untested_examples(root):
    """An example counts as run if a test's code has its path or name, or if one that is run imports it."""
    named = {
        node.value.rpartition("/")[2]
        for test in (root / "tests").rglob("*.py")
        if test.parent.name != "docs" and "examples" in test.read_text()
        for node in nodes(test, ast.Constant)
        if isinstance(node.value, str)
    }
    examples = [path for path in (root / "examples").rglob("*.*") if path.suffix != ".pyc" and path.is_file()]
    imported = {
        f"{node.module if isinstance(node, ast.ImportFrom) else node.names[0].name}.py"
        for path in examples
        if path.name in named and path.suffix == ".py"
        for node in nodes(path, ast.Import, ast.ImportFrom)
    }
    return sorted({path.name for path in examples} - named - imported)


def test_every_example_is_run_by_a_test():
    assert untested_examples(ROOT) == []


def test_a_mention_is_not_a_run(tmp_path):
    for name, text in {
        "examples/run.py": "import model",
        "examples/model.py": "",
        "examples/forgotten.py": "import unused",
        "examples/unused.py": "",
        "tests/test_it.py": "'''Unlike examples/forgotten.py, this is run.'''\nrun('examples/run.py')",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert untested_examples(tmp_path) == ["forgotten.py", "unused.py"]
