"""The quick selection keeps up with the tests."""

import pytest

from tests import tiny
from tests.quick import QUICK


@pytest.mark.parametrize("entry", QUICK)
def test_each_entry_exists(entry):
    file, _, function = entry.partition("::")
    source = (tiny.ROOT / file).read_text(encoding="utf-8")
    assert not function or f"\ndef {function}(" in source


def test_every_folder_that_needs_no_gpu_has_an_entry():
    folders = {file.parent for file in (tiny.ROOT / "tests").rglob("test_*.py")}
    covered = {(tiny.ROOT / entry.partition("::")[0]).parent for entry in QUICK}
    assert covered == folders - {tiny.ROOT / "tests" / "gpu"}
