"""Derives the types of `aiocoll.blocking`'s calls from the source of `aiocoll.Context`. The build runs it.

No annotation can say "these parameters and one more keyword", so the signatures have to be spelled out.
"""

import ast
import copy
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
STUB = ROOT / "aiocoll/blocking/_calls.pyi"
WRITTEN_BY_HAND = {"close", "abort"}
OWN_IMPORTS = {
    "Future": "concurrent.futures",
    "Literal": "typing",
    "overload": "typing",
    "Proxy": "aiocoll.blocking._proxy",
    "ReshardPlan": "aiocoll.blocking._proxy",
    "Stream": "aiocoll.blocking._proxy",
}


def imports(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """Each name that a module imports, with a statement that imports it alone."""
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                single = copy.copy(node)
                single.names = [alias]
                yield alias.asname or alias.name.partition(".")[0], ast.unparse(single)


def calls(tree: ast.Module) -> Iterator[ast.FunctionDef | ast.AsyncFunctionDef]:
    """The public methods of a module's classes. Overloads stand for their implementation."""
    overloaded = set()
    for node in (node for kind in tree.body if isinstance(kind, ast.ClassDef) for node in kind.body):
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        if "overload" in map(ast.unparse, node.decorator_list):
            overloaded.add(node.name)
            yield node
        elif not node.name.startswith("_") and node.name not in overloaded | WRITTEN_BY_HAND:
            yield node


def declarations(call: ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[str]:
    result, doc = ast.unparse(call.returns), ast.get_docstring(call, clean=False)
    body = f"\n        {doc!r}" if doc else " ..."
    if result.startswith(("Operation[", "Started[")):
        result = ast.unparse(call.returns.slice)
    elif isinstance(call, ast.FunctionDef):
        kept = [name for name in map(ast.unparse, call.decorator_list) if name in ("property", "overload")]
        yield "".join(f"    @{name}\n" for name in kept)
        yield f"    def {call.name}({ast.unparse(call.args)}) -> {result}:{body}\n"
        return
    for wait, default, returns in ("True", ast.Constant(...), result), ("False", None, f"Future[{result}]"):
        args = copy.deepcopy(call.args)
        args.kwonlyargs.append(ast.arg("wait", ast.Name(f"Literal[{wait}]")))
        args.kw_defaults.append(default)
        yield f"    @overload\n    def {call.name}({ast.unparse(args)}) -> {returns}:{body}\n"


def write() -> None:
    paths = sorted((ROOT / "aiocoll/_context").glob("*.py"))
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in paths if path.name != "types.py"]
    lines = (line for tree in trees for call in calls(tree) for line in declarations(call))
    text = "class Calls(Proxy):\n" + "".join(lines)
    known = {name: statement for tree in trees for name, statement in imports(tree)}
    known |= {name: f"from {module} import {name}" for name, module in OWN_IMPORTS.items()}
    used = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
    header = [
        f"# Written by tools/{Path(__file__).name}.",
        '# mypy: disable-error-code="overload-overlap"',
        *sorted(known[name] for name in used & set(known)),
    ]
    stub = "\n".join([*header, "", text])
    if not STUB.exists() or STUB.read_text(encoding="utf-8") != stub:  # a type checker may be reading it
        STUB.write_text(stub, encoding="utf-8")


if __name__ == "__main__":
    write()
