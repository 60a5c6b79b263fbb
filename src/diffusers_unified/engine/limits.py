"""The most that one call may ask for. It imports nothing, so the command line can refuse at once."""

MAX_PIXELS = 8192**2
MAX_INPUT_PIXELS = 120_000_000
MAX_PROMPT_CHARACTERS = 2_000_000
MAX_COUNTS = {"height": 2**16, "width": 2**16, "num_inference_steps": 10_000, "num_images_per_prompt": 10_000}


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} x {height} is over the limit of {MAX_PIXELS:,} pixels. Ask for less.")


def check_characters(count: int, name: str) -> None:
    """Before tokenising, which takes seconds and a hundred times the text's memory."""
    if count > MAX_PROMPT_CHARACTERS:
        raise ValueError(f"{name} has {count:,} characters, over the limit of {MAX_PROMPT_CHARACTERS:,}. Shorten it.")
