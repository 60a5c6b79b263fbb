"""Verify a model's files, run it briefly, and print a report to paste into a bug."""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from . import options
from .mistakes import describe_mistake

if TYPE_CHECKING:
    from ..checkpoints.hub import Repository
    from .report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", help="folder, single file or Hub id; a language model too (default: the built-in toy)")
    options.add_single_file_options(parser)
    add("--size", type=options.size, metavar="WxH", help="of the image (default: 256x256, or the model's if less)")
    add("--steps", type=options.positive, default=2, metavar="N", help="default: %(default)s")
    add("-o", "--output", metavar="FILE", help="keep the image")
    add("--device", default="auto", help="such as cpu or cuda:1 (default: auto, for every GPU)")
    options.add_memory_options(parser, quantize=False)


def run(arguments: argparse.Namespace) -> int:
    from ..checkpoints.builtin import BUILTIN_MODEL, LATEST_VERSION
    from ..engine.sizes import Size
    from ..tools.check import PROMPT, Checkup
    from ..tools.check_language_model import LanguageModelCheckup
    from .image_files import choose_output, save_image
    from .report import Report, describe_machine, describe_peak

    output = None if arguments.output is None else choose_output(arguments.output)
    model = arguments.model or str(BUILTIN_MODEL)
    size = None
    if arguments.size:
        width, height = arguments.size
        size = Size(height, width)
    repository = options.repository(arguments)
    checkup_class = Checkup
    if _is_language_model(repository):
        if size or output:
            raise ValueError(f"{model} generates only text, and no image. Remove --size and -o.")
        checkup_class = LanguageModelCheckup
    checkup = checkup_class(repository, options.load_options(arguments), size, arguments.steps)
    report = Report(model)
    failed = []
    print("```")
    try:
        report.line("Model", report.model_name if arguments.model else "the built-in toy")
        chosen = {name: getattr(arguments, name) for name in ("device", "dtype", "max_memory")}
        report.line("Options", ", ".join(f"{name} {value}" for name, value in chosen.items() if value))
        for label, text in describe_machine().items():
            report.line(label, text)
        print()
        for stage in checkup.stages:
            if not _run_stage(stage, report):
                failed.append(stage.__name__)
        print()
        report.line("Peak", describe_peak())
        _print_choices(checkup.describe_choices, report)
        report.line("Result", f"FAILED: {', '.join(failed)}" if failed else "ok")
    finally:
        print("```", flush=True)
    if output and checkup.image:
        record = {"model": arguments.model, "seed": 0, "prompt": PROMPT, "num_inference_steps": arguments.steps}
        if arguments.model is None:
            record["revision"] = LATEST_VERSION
        save_image(checkup.image, output, {**record, "width": checkup.image.width, "height": checkup.image.height})
    return 1 if failed else 0


def _is_language_model(repository: "Repository") -> bool:
    from ..pipelines.loading import is_pipeline

    try:
        return not is_pipeline(repository.open())
    except (OSError, ValueError):  # the report's first stage will say what is wrong
        return False


def _print_choices(describe: Callable[[], list[str]], report: "Report") -> None:
    try:
        lines = describe()
    except RuntimeError as error:  # a stage may have left the GPU unusable, and the report must still end
        lines = [f"unknown: {error}"]
    for index, line in enumerate(lines):
        report.line("" if index else "Chosen", line)


def _run_stage(stage: Callable[[], str], report: "Report") -> bool:
    """Printed at once, so that a process that is killed leaves the report so far."""
    from ..tools.check import Skipped

    start = time.monotonic()
    frames: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.filterwarnings("ignore", ".* is far from the area")  # the image is small on purpose
        try:
            text = stage()
            verdict = "ok"
        except Skipped as reason:
            text = str(reason)
            verdict = "skipped"
        except Exception as error:
            mistake = describe_mistake(error)
            text = mistake or f"{type(error).__name__}: {error}"
            verdict = "FAILED"
            if not mistake:
                frames = report.frames(error)
    report.line(stage.__name__, f"{verdict:<8}{time.monotonic() - start:6.1f} s  {text}")
    for line in frames:
        report.line("", line)
    for warning in caught:
        if issubclass(warning.category, UserWarning | RuntimeWarning):
            report.note(str(warning.message))
    return verdict != "FAILED"
