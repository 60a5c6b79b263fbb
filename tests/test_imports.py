"""What the source may import and use: its folders in one direction, no cycle, and no other module's private names."""

import ast
import graphlib
from collections import defaultdict

import pytest

from tests.tiny import ROOT

PACKAGE = ROOT / "src" / "diffusers_unified"
LAYERS = (
    {"cli", "__main__"},
    {"serving"},
    {"training", "tools"},
    {"pipelines"},
    {"engine"},
    {"models"},
    {"loading"},
    {"lora"},
    {"parallel", "long_context"},
    {"quantization"},
    {"memory"},
    {"layers", "checkpoints"},
    {"native", "registration", "forking"},
)
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def parse_package(folder):
    """The syntax tree of each module, by its dotted name. That of a package ends in `__init__`."""
    return {
        ".".join(file.relative_to(folder.parent).with_suffix("").parts): ast.parse(file.read_text(encoding="utf-8"))
        for file in sorted(folder.rglob("*.py"))
    }


MODULES = parse_package(PACKAGE)


def imports(modules):
    """(module, the parts of the dotted name that it imports), also inside functions and for type checking."""
    for module, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                start = module.split(".")[: -node.level] if node.level else []
                middle = node.module.split(".") if node.module else []
                yield from ((module, [*start, *middle, alias.name]) for alias in node.names)


def find_cycle(modules):
    """The package's own `__init__` is left out: it imports the public names only when they are used."""
    graph = defaultdict(set)
    for module, parts in imports(modules):
        for candidate in (parts, parts[:-1], [*parts[:-1], "__init__"]):
            if ".".join(candidate) in modules:
                if candidate[1:] != ["__init__"]:
                    graph[module].add(".".join(candidate))
                break
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name.strip("_") != ""


def defined_names(tree):
    """Functions, classes, variables, and attributes that are set on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def used_attributes(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            yield getattr(node.args[1], "value", None)


def find_private_uses(modules, of_libraries=()):
    """Private names that a module imports, or uses although only another of `modules` defines them."""
    uses = {f"{module} imports {parts[-1]}" for module, parts in imports(modules) if any(map(is_private, parts))}
    defined = {module: set(filter(is_private, defined_names(tree))) for module, tree in modules.items()}
    ours = set().union(*defined.values()) - set(of_libraries)
    for module, tree in modules.items():
        uses.update(f"{module} uses {name}" for name in ours.intersection(used_attributes(tree)) - defined[module])
    return sorted(uses)


def test_imports_point_one_way():
    wrong = set()
    for module, (package, *names) in imports(MODULES):
        folder = module.split(".")[1]
        crosses = package == PACKAGE.name and folder != "__init__" and names[0] not in (folder, "__version__")
        # A public name may come from any layer, so only the top one takes those.
        if crosses and DEPTH.get(names[0], 0) <= DEPTH[folder] > 0:
            wrong.add(f"{module} imports {names[0]}")
    assert not wrong


def test_no_module_imports_itself_through_others():
    assert find_cycle(MODULES) is None


def test_no_private_name_is_used_from_another_module():
    # These are the libraries' names, which our subclasses set too. docs/architecture.md lists what we rely on.
    of_libraries = {"_no_split_modules", "_keep_in_fp32_modules_strict", "_supports_sdpa", "_execution_device"}
    of_libraries.add("_interrupt")  # on FLUX.1 it is diffusers' own
    of_libraries.add("_apply_gate")  # of transformers' stacked experts, which our protocol describes
    assert find_private_uses(MODULES, of_libraries) == []


def written(tmp_path, **sources):
    (tmp_path / "package").mkdir()
    for name, source in sources.items():
        (tmp_path / "package" / f"{name}.py").write_text(source, encoding="utf-8")
    return parse_package(tmp_path / "package")


def test_a_cycle_is_found_even_if_an_import_hides_in_a_function(tmp_path):
    modules = written(tmp_path, a="from .b import B", b="from . import c", c="def late():\n    from .a import A")
    assert set(find_cycle(modules)) == {"package.a", "package.b", "package.c"}


@pytest.mark.parametrize(
    "use", ["from .a import _helper", "thing._hook()", "hasattr(thing, '_hook')", "thing._value = 2"]
)
def test_a_private_use_is_found(tmp_path, use):
    owner = "def _helper(): ...\nclass Thing:\n    def _hook(self):\n        self._value = 1"
    assert len(find_private_uses(written(tmp_path, a=owner, b=use))) == 1
