"""Imports run one way, as the table in docs/architecture.md says. Late and typing-only imports count too."""

import ast
import re

from docs.pages import read
from support import ROOT

SOURCE = ROOT / "src" / "convolt"
ENTRANCES = {"__init__.py", "__main__.py", "backends/__init__.py", "frontends/__init__.py"}  # in no row


def allowed_imports():
    """For each part, itself and all that it may import. A row can name only those above it."""
    allowed = {}
    table = read("docs/architecture.md").partition("| Imports |\n|---|---|---|\n")[2].partition("\n\n")[0]
    for row in table.splitlines():
        parts, _, imports = (re.findall("`(.*?)`", cell) for cell in row.split("|")[1:-1])
        below = {part for name in imports for part in allowed[name]}
        allowed |= {part: below | {part} for part in parts}
    return allowed


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_follow_the_table():
    allowed = allowed_imports()
    assert [part for part in allowed if not (SOURCE / part).exists()] == []
    prefixes = {part: f"convolt.{part.removesuffix('.py').strip('/').replace('/', '.')}." for part in allowed}
    wrong = []
    for path in SOURCE.rglob("*.py"):
        if (name := path.relative_to(SOURCE).as_posix()) in ENTRANCES:
            continue
        own = next((part for part in allowed if name.startswith(part)), None)
        assert own, f"{name} is in no row of the table"
        permitted = tuple(prefixes[part] for part in allowed[own])
        modules = [f"{module}." for module in imported_by(path)]
        wrong += [(name, m) for m in modules if m.startswith("convolt.") and not m.startswith(permitted)]
    assert wrong == []
