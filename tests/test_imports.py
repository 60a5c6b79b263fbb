"""What the source may import: its own layers in one direction, and no private name of other libraries."""

import ast

from tests.tiny import ROOT

PACKAGE = ROOT / "src" / "diffusers_unified"
LAYERS = (
    {"cli", "__main__"},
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
    {"registration"},
)
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imports():
    """(file, the dotted name of what it imports), also inside functions."""
    for file in sorted(PACKAGE.rglob("*.py")):
        package = file.relative_to(PACKAGE.parent).parts[:-1]
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                start = package[: len(package) + 1 - node.level] if node.level else ()
                module = node.module.split(".") if node.module else ()
                yield from ((file, [*start, *module, alias.name]) for alias in node.names)


def test_imports_point_one_way():
    wrong = set()
    for file, (package, *names) in imports():
        own = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        crosses = package == PACKAGE.name and own != "__init__" and names[0] not in (own, "__version__")
        # A public name may come from any layer, so only the top one takes those.
        if crosses and DEPTH.get(names[0], 0) <= DEPTH[own] > 0:
            wrong.add(f"{file.relative_to(PACKAGE)} imports {names[0]}")
    assert not wrong


def test_no_private_name_of_another_library_is_imported():
    foreign = [names for _, names in imports() if names[0] not in (PACKAGE.name, "__future__")]
    assert foreign and not [names for names in foreign if any(n[0] == "_" != n[-1] for n in names)]
