"""The Markdown report."""

from collections.abc import Iterator, Sequence

from ..small import LABEL
from .runner import Job, Outcome, Row

SECTIONS = {
    "Machine": "Times are medians after a warm-up, with the device synchronised. A step from disk is timed once.",
    "Models": "Weights are random, in bfloat16. The vocabulary, the VAE and the vision tower are not at real size.",
    "A step beside its bare products": (
        "A guided step with resident weights, beside its own matrix products, convolutions and attention calls."
    ),
    "Streaming": (
        "Both sides keep every decoder layer on the host or on disk, and the rest on the device. The link is a copy "
        "from pinned memory, or direct reads of the same files. The page cache helps neither side."
    ),
    "Quantised kernels": (
        "One linear layer, with the kernel that the package chooses; the log below has each choice and its timings. "
        "The error is relative to the unpacked matrix in float32, so with 4-bit activations it includes their rounding."
    ),
    "Integer matmuls": (
        "Inputs rounded to int8 against each format, the rounding included in the time and in the error, whichever "
        "kernel the package would choose. Without a GPU, the plain reference stands in."
    ),
    "Experts on the CPU": (
        "The time of a decoded token, with every expert in host memory. The log below has the rates that the default "
        "is chosen by."
    ),
    "Sparse attention": (
        "One layer's causal attention, with the estimate of the pattern included, beside torch's dense kernel. Random "
        "queries and keys scatter the diagonals of vertical-slash, which is its worst case."
    ),
    "The planner": "The forecasts of `diffusers-unified plan`, beside a run with the same budget.",
}


def render(results: Sequence[tuple[Job, Outcome]], small: bool, seconds: float) -> str:
    failures = sum(outcome.failure is not None for _, outcome in results)
    blocks = ["# GPU benchmark", f"{len(results) - failures} of {len(results)} jobs succeeded, in {seconds:.0f} s."]
    if small:
        blocks.append(f"**{LABEL}**")
    for section, method in SECTIONS.items():
        in_section = [(job, outcome) for job, outcome in results if job.section == section]
        blocks += [f"## {section}", method]
        if rows := [row for _, outcome in in_section for row in outcome.rows]:
            blocks.append("\n".join(_table(rows)))
        for job, outcome in in_section:
            if outcome.failure:
                blocks.append(f"**Failed: {job.label}**\n\n```text\n{outcome.failure}\n```")
    messages = dict.fromkeys(" ".join(message.split()) for _, outcome in results for message in outcome.messages)
    if messages:
        blocks += ["## Warnings and log", "\n".join(f"- {message}" for message in messages)]
    return "\n\n".join(blocks) + "\n"


def _table(rows: list[Row]) -> Iterator[str]:
    columns = list(rows[0])
    yield f"| {' | '.join(columns)} |"
    yield "|---" * len(columns) + "|"
    for row in rows:
        yield f"| {' | '.join(row[column] for column in columns)} |"


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.0f} ms" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"


def megabytes(size: float) -> str:
    return f"{size / 1e6:.0f} MB" if size >= 1e8 else f"{size / 1e6:.3g} MB"
