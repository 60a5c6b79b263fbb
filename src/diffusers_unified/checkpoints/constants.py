"""Read a text constant from a publisher's Python file without running it."""

import ast
from pathlib import Path


def read_text_constant(file: Path, name: str) -> str | None:
    """The string literal that the file's top level last assigns to `name`, if there is one."""
    try:
        return parse_text_constant(file.read_bytes(), name)
    except (OSError, MemoryError):
        return None


def parse_text_constant(source: bytes, name: str) -> str | None:
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    for statement in reversed(statements):
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=target)], value=ast.Constant(value=str(text)))
                | ast.AnnAssign(target=ast.Name(id=target), value=ast.Constant(value=str(text)))
            ) if target == name:
                return text
    return None
