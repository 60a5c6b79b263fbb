"""Verify a model's files, run it briefly, and print a report to paste into a bug."""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any

from . import options
from .mistakes import describe_mistake


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", help="folder or Hub id (default: the built-in toy)")
    add("--size", type=options.size, metavar="WxH", help="of the picture (default: 256x256, or the model's if less)")
    add("--steps", type=options.positive, default=2, metavar="N", help="default: %(default)s")
    add("-o", "--output", metavar="FILE", help="keep the picture")
    add("--device", default="auto", help="such as cpu or cuda:1 (default: auto, for every GPU)")
    options.add_memory_options(parser, quantize=False)


def run(arguments: argparse.Namespace) -> int:
    from ..checkpoints.hub import Repository
    from ..engine.sizes import Size
    from ..pipelines.loading import BUILTIN_MODEL
    from ..tools.check import PROMPT, Checkup
    from .image_files import choose_output, save_image
    from .report import Report, describe_machine, describe_peak

    output = None if arguments.output is None else choose_output(arguments.output)
    model, size = arguments.model or str(BUILTIN_MODEL), arguments.size and Size(*arguments.size[::-1])
    checkup = Checkup(Repository(model), options.load_options(arguments), size, arguments.steps)
    report, failed = Report(model), []
    print("```")
    try:
        report.line("Model", report.model_name if arguments.model else "the built-in toy")
        chosen = {name: getattr(arguments, name) for name in ("device", "dtype", "max_memory")}
        report.line("Options", ", ".join(f"{name} {value}" for name, value in chosen.items() if value))
        for label, text in describe_machine().items():
            report.line(label, text)
        print()
        failed = [stage.__name__ for stage in checkup.stages if not _run_stage(stage, report)]
        print()
        report.line("Peak", describe_peak())
        _print_choices(checkup.describe_choices, report)
        report.line("Result", f"FAILED: {', '.join(failed)}" if failed else "ok")
    finally:
        print("```", flush=True)
    if output and checkup.drawn:
        record = {"model": arguments.model, "seed": 0, "prompt": PROMPT, "num_inference_steps": arguments.steps}
        save_image(checkup.drawn, output, {**record, "width": checkup.drawn.width, "height": checkup.drawn.height})
    return 1 if failed else 0


def _print_choices(describe: Callable[[], list[str]], report: Any) -> None:
    try:
        lines = describe()
    except RuntimeError as error:  # a stage may have left the GPU unusable, and the report must still end
        lines = [f"unknown: {error}"]
    for index, line in enumerate(lines):
        report.line("" if index else "Chosen", line)


def _run_stage(stage: Callable[[], str], report: Any) -> bool:
    """Printed at once, so that a process that is killed leaves the report so far."""
    from ..tools.check import Skipped

    start, frames = time.monotonic(), list[str]()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.filterwarnings("ignore", ".* is far from the area")  # the picture is small on purpose
        try:
            verdict, text = "ok", stage()
        except Skipped as reason:
            verdict, text = "skipped", str(reason)
        except Exception as error:
            verdict, text = "FAILED", describe_mistake(error) or f"{type(error).__name__}: {error}"
            frames = [] if describe_mistake(error) else report.frames(error)
    report.line(stage.__name__, f"{verdict:<8}{time.monotonic() - start:6.1f} s  {text}")
    for line in frames:
        report.line("", line)
    for warning in caught:
        if issubclass(warning.category, UserWarning | RuntimeWarning):
            report.note(str(warning.message))
    return verdict != "FAILED"
