"""Tell a user's mistake, which gets one line, from a fault of ours, which gets a traceback."""

import re


def describe_mistake(error: Exception) -> str | None:
    ran_out = isinstance(error, RuntimeError) and re.search("out of memory|can't allocate memory", str(error))
    if ran_out or (isinstance(error, MemoryError) and not str(error)):  # torch has no one class for it
        return "Out of memory. Leave more for activations with a lower --max-memory, or ask for a smaller --size."
    if isinstance(error, ValueError | OSError | FloatingPointError | MemoryError):
        return " ".join(str(error).split())
    return None
