import pytest

from diffusers_unified.memory.budget import parse_bytes
from tests.fuzz import harness


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda: {}["key"], "KeyError"),
        (lambda: int("a text that is long enough"), "not raised by us"),
        (lambda: bytearray(2 * harness.MEMORY_BYTES), "MemoryError"),
        (lambda: any(False for _ in iter(int, 1)), "TooSlow"),
    ],
)
def test_a_fault_is_reported(fault, reason, monkeypatch):
    monkeypatch.setattr(harness, "CPU_SECONDS", 0.1 if reason == "TooSlow" else 10)
    monkeypatch.setattr(harness, "SCALE", 1)
    with pytest.raises(pytest.fail.Exception, match=reason):
        harness.fuzz(lambda _: fault(), 1)


def test_cases_that_are_all_refused_test_too_little():
    with pytest.raises(AssertionError, match="refused"):
        harness.fuzz(lambda _: parse_bytes("much"), 3)
