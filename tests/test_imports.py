"""The modules of the package and of its bindings are in layers: none imports itself by way of others."""

import ast
import graphlib
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

import hilt


def executed(node: ast.AST) -> Iterator[ast.AST]:
    """`node` and all within it, less what only a type checker reads."""
    yield node
    for_checkers = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if for_checkers else ast.iter_child_nodes(node):
        yield from executed(child)


def import_graph(root: Path) -> dict[str, set[str]]:
    """Each module of the package at `root`, with those that it imports, in functions too."""
    paths = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in sorted(root.rglob("*.py"))
    }
    modules = {*paths, f"{root.name}._native"}
    graph: dict[str, set[str]] = {name: set() for name in paths}
    for name, path in paths.items():
        package = ".".join(path.parent.relative_to(root.parent).parts)
        for node in executed(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names} & modules
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                members = (f"{source}.{alias.name}" for alias in node.names)
                graph[name] |= {member if member in modules else source for member in members} & modules
    return graph


def find_cycle(graph: dict[str, set[str]]) -> list[str] | None:
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def test_no_module_imports_itself_by_way_of_others() -> None:
    graph = import_graph(Path(hilt.__file__).parent)
    assert "hilt._graph.tensor" in graph["hilt"]
    assert find_cycle(graph) is None


@pytest.mark.parametrize(
    ("crate", "user", "used"), [("bindings", "arrays", "errors"), ("cpu", "gemm", "call")]
)
def test_no_module_of_a_crate_uses_itself_by_way_of_others(crate: str, user: str, used: str) -> None:
    root, graph = Path(__file__).parents[1] / "rust" / crate / "src", {}
    for path in root.rglob("*.rs"):
        module = path.relative_to(root).parts[0].removesuffix(".rs")
        lists = re.findall(r"crate::(\w+|\{[^;]*\})", path.read_text("utf-8"))
        names = {name.strip().partition("::")[0] for each in lists for name in each.strip("{}").split(",")}
        graph.setdefault(module, set()).update(names - {module})
    assert used in graph[user]
    assert find_cycle(graph) is None


@pytest.mark.parametrize(
    ("source", "is_cycle"),
    [
        ("import layered", True),
        ("from layered import name", True),
        ("from . import upper", True),
        ("def late():\n    from layered.upper import name", True),
        ("if TYPE_CHECKING:\n    pass\nelse:\n    import layered.upper", True),
        ("if TYPE_CHECKING:\n    import layered.upper", False),
    ],
)
def test_each_way_to_close_a_cycle_is_found(tmp_path: Path, source: str, is_cycle: bool) -> None:
    (root := tmp_path / "layered").mkdir()
    (root / "__init__.py").write_text("from layered.upper import name")
    (root / "upper.py").write_text("from layered import lower")
    (root / "lower.py").write_text(source)
    assert (find_cycle(import_graph(root)) is not None) == is_cycle
