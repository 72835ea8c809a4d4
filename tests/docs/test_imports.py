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


NAMED_TUPLES = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
# What other libraries offer in no public way.
FOREIGN = {
    "_at_fork_reinit",
    "_exit",
    "_private",
    "_remap_legacy_state_dict",
    "_schema",
    "_version",
    "__cxa_atexit",
}


def private_names(source):
    """The private names that some code defines, and those that it takes from other objects or modules."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                defined.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                defined.add(name)
            case ast.Attribute(_, name):
                used.add(name)
            case ast.ImportFrom(module, names):
                used.update(module.split("."), (alias.name for alias in names))
    used = {name for name in used if name.startswith("_") and not name.endswith("__")}
    return defined, used - NAMED_TUPLES - FOREIGN


def test_no_part_reaches_the_private_names_of_another():
    parts = [*allowed_imports(), ""]
    defined, used = {part: set() for part in parts}, {}
    for path in SOURCE.rglob("*.py"):
        name = path.relative_to(SOURCE).as_posix()
        part = next(part for part in parts if name.startswith(part))
        own, used[part, name] = private_names(path.read_text("utf-8"))
        defined[part] |= own | {path.stem}
    reached = {name: names - defined[part] for (part, name), names in used.items()}
    assert {name: names for name, names in reached.items() if names} == {}


def test_a_private_name_is_seen_however_it_is_reached():
    source = "from a._b import _c\nmodel._d.e\nmodel._f = 1\nself._g = row._replace()"
    assert private_names(source)[1] == {"_b", "_c", "_d", "_f"}


def test_shipped_code_patches_nothing():
    imports = {module for path in SOURCE.rglob("*.py") for module in imported_by(path)}
    assert [module for module in imports if "mock" in module.split(".")] == []
