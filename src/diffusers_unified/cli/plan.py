"""Show whether a model fits, where its weights go and how fast it will run, without downloading them."""

import argparse
import json
import os
from collections.abc import Iterator
from typing import Any

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="folder, single file or Hub id of a pipeline, or a transformers language model")
    options.add_single_file_options(parser)
    parser.add_argument("--size", type=options.size, metavar="WxH", help="default: the model's")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    options.add_memory_options(parser)
    options.add_cpu_experts_option(parser)


def run(arguments: argparse.Namespace) -> None:
    from ..checkpoints.single_file import names_a_file
    from ..engine.sizes import Size
    from ..layers.forward_batch import Stage
    from ..pipelines.registry import family_of
    from ..tools.plan import describe_with_int4, read_outline
    from ..training.footprint import step_bytes
    from ..training.settings import TrainingSettings

    for name in (arguments.model, *arguments.companion):
        if names_a_file(name) and not os.path.exists(os.path.expanduser(name)):
            raise FileNotFoundError(f"{name} is not on this machine, and `plan` downloads no weights. Give its path.")
    size = None
    if arguments.size:
        width, height = arguments.size
        size = Size(height, width)
    outline = read_outline(options.repository(arguments), options.load_options(arguments), size)
    report = describe_with_int4(outline)
    report["training_bytes"] = None
    if outline.pipeline is not None and family_of(outline.pipeline).is_trainable:
        report["training_bytes"], _ = step_bytes(
            outline.pipeline, TrainingSettings(), {Stage.DENOISING}, size=outline.size
        )
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    from ..memory.budget import format_bytes
    from ..tools.kernel_report import KernelReport

    def listed(label: str, sizes: dict[str, int], preposition: str = "on") -> Iterator[str]:
        parts = [f"{format_bytes(size)} {preposition} {name}" for name, size in sizes.items() if size]
        if parts:
            yield f"{label:<13}{', '.join(parts)}"

    form = f"quantised, the rest in {report['dtype']}" if report["quantized"] else f"in {report['dtype']}"
    yield f"{'Weights':<13}{format_bytes(report['weight_bytes'])} {form}, computed on {report['device']}"
    yield from listed("Budget", report["budget_bytes"])
    yield f"{'Minimum':<13}{format_bytes(report['minimum_bytes'])} ({report['minimum_bytes']} bytes)"
    yield from listed("Resident", report["resident_bytes"])
    yield from listed("Streamed", report["streamed_bytes"], "of")
    yield from listed("Cache", report["cache_bytes"])
    if limit := report["host_cache_limit"]:
        yield f"{'Host cache':<13}unless --max-memory has cpu=SIZE, {limit}"
    yield from listed("Read buffers", {report["device"]: report["buffer_bytes"]})
    peak = format_bytes(report["peak_bytes"])
    activations = format_bytes(report["activation_bytes"])
    yield f"{'Peak memory':<13}{peak}, of which activations {activations}"
    if speeds := report["speeds"]:
        source = "disk" if report["direct_reads"] else "page cache"
        rates = {source: speeds["disk"], "link": speeds["link"], "experts on the CPU": speeds["cpu_experts"]}
        measured = [f"{name} {rate / 1e9:.1f} GB/s" for name, rate in rates.items() if rate]
        yield f"{'Measured':<13}{', '.join(measured)}, {speeds['operations'] / 1e9:,.0f} GFLOP/s"
    for index, kernel in enumerate(report["kernels"]):
        label = "" if index else "Kernels"
        yield f"{label:<13}{KernelReport(**kernel)}"
    for name in ("token", "step"):
        if name not in report:
            continue
        cost = report[name]
        label = f"Each {name}"
        line = f"{label:<13}reads {format_bytes(cost['disk_bytes'])}"
        if cost["link_bytes"]:
            line += f", copies {format_bytes(cost['link_bytes'])} to the GPU"
        if cost["cpu_bytes"]:
            line += f", multiplies {format_bytes(cost['cpu_bytes'])} of experts on the CPU"
        if cost["seconds"] is not None:
            line += f", about {cost['seconds']:.3g} s"
        if name == "step":
            line += f" ({report['size']['width']} x {report['size']['height']}, {report['steps']} steps)"
        yield line
    if packed := report.get("int4"):
        names = [name for name in ("token", "step") if name in packed]
        reads = [f"each {name} reads {format_bytes(packed[name]['disk_bytes'])}" for name in names]
        yield f"{'With int4':<13}weights {format_bytes(packed['weight_bytes'])}, {', '.join(reads)}"
    if needed := report["training_bytes"]:
        yield f"{'Training':<13}a step with train's defaults needs about {format_bytes(needed)} besides the weights"
    for advice in report["advice"]:
        yield f"- {advice}"
