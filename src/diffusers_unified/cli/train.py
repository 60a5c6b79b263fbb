"""Train a LoRA adapter on a folder or dataset of captioned images, edit pairs, or questions and answers."""

import argparse
import os
from dataclasses import fields
from pathlib import Path

from ..training.settings import OPTIMIZERS, TrainingSettings
from ..training.stopping import Stopped
from . import options

_QUESTION = "Describe this picture."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", help="images with .txt captions or metadata; a CSV, JSON or Parquet file; a dataset or its Hub id")
    add("-o", "--output", type=_path, required=True, metavar="FOLDER", help="for the adapter and the run's state")
    add("-m", "--model", help="folder, single file or Hub id (default: the built-in toy)")
    options.add_single_file_options(parser)
    add("--device", default="auto", help="default: auto, which streams what does not fit")
    options.add_memory_options(parser)
    add("--resume", action="store_true", help="go on with the run in the output folder, if there is one")

    add = parser.add_argument_group("data").add_argument
    add("--sources", type=_path, action="append", default=[], metavar="FOLDER", help="input images, for editing")
    add("--masks", type=_path, metavar="FOLDER", help="a mask under each image's name; white is learnt")
    add("--alpha-mask", action="store_true", help="take an image's transparency for its mask")
    add("--unmasked-weight", type=float, metavar="WEIGHT", help="of what is black in a mask (default: 0)")
    add(
        "--folder-repeats",
        action=argparse.BooleanOptionalAction,
        help="whether a folder such as 10_cat repeats its images (default: yes, but not 01_front or 100_FUJI)",
    )
    add("--caption", metavar="TEXT", help="for images that have none")
    add("--trigger", metavar="TEXT", help="put before each caption that lacks it")
    add("--question", nargs="?", const=_QUESTION, metavar="TEXT", help="learn to answer it with the captions")
    add("--resolution", type=options.positive, metavar="N", help="train at about N x N pixels (default: the model's)")
    add("--flip", action="store_true", help="mirror half of the images to be generated")
    add("--caption-dropout", type=float, metavar="SHARE", help="of examples without their prompt (default: 0)")
    add("--system-prompt", metavar="TEXT", help="replaces the model's own; '' for none")

    add = parser.add_argument_group("tables and datasets").add_argument
    add("--split", metavar="NAME", help="default: train")
    add("--dataset-config", metavar="NAME", help="for a dataset that has several configurations")
    add("--image-column", metavar="NAME", help="the images to be generated, or asked about")
    add("--source-column", action="append", default=[], metavar="NAME", help="input images; repeat for several")
    add("--mask-column", metavar="NAME", help="the masks")
    add("--caption-column", metavar="NAME", help="the captions, instructions or questions")
    add("--answer-column", metavar="NAME", help="the answers")

    add = parser.add_argument_group("training").add_argument
    usual = "default: %(default)s"
    for flag in ("--steps", "--batch-size", "--accumulate", "--rank", "--save-every"):
        add(flag, type=options.positive, metavar="N", help=usual)
    add("--keep-checkpoints", type=options.positive, metavar="N", help="keep the last N saves as checkpoint-STEP")
    add("--alpha", type=float, help="default: the rank")
    add("--modules", nargs="+", metavar="NAME", help="attention, mlp, experts, or parts of names (default: first two)")
    add("--optimizer", type=str.lower, choices=OPTIMIZERS, help=usual)
    add("--learning-rate", type=float, metavar="RATE", help=usual)
    add("--schedule", choices=("constant", "cosine"), help=usual)
    add("--warmup", type=_count, metavar="STEPS", help=usual)
    add("--weight-decay", type=float, metavar="RATE", help=usual)
    add("--timestep-shift", type=float, metavar="SHIFT", help="above 1, train more at high noise (default: 1)")
    add("--gradient-checkpointing", action=argparse.BooleanOptionalAction, help="less memory, a third more time")
    add("--seed", type=options.seed, help=usual)
    parser.set_defaults(**vars(TrainingSettings()))

    add = parser.add_argument_group("results").add_argument
    add("--samples", type=_count, default=4, metavar="N", help="from the examples' prompts (default: 4)")
    add("--sample-prompt", action="append", default=[], metavar="TEXT", help="instead of those; repeat for several")
    add("--sample-every", type=options.positive, metavar="STEPS", help="default: only at the end")
    add("--sample-steps", type=options.positive, metavar="N", help="default: the model's")
    add("--report-to", nargs="+", default=[], metavar="TRACKER", help="such as tensorboard or wandb")
    add("--push-to-hub", metavar="REPOSITORY", help="upload the adapter, its card and the final samples")
    add("--private", action="store_true", help="create that repository as a private one")


def run(arguments: argparse.Namespace) -> int:
    values = {field.name: getattr(arguments, field.name) for field in fields(TrainingSettings)}
    settings = TrainingSettings(**values)

    from ..training.columns import ColumnChoice
    from ..training.folders import FolderReader
    from ..training.locations import choose_reader
    from ..training.run import Base, Reporting, train

    columns = ColumnChoice(
        image=arguments.image_column,
        sources=arguments.source_column,
        mask=arguments.mask_column,
        caption=arguments.caption_column,
        answer=arguments.answer_column,
    )
    folder_reader = FolderReader(
        folder=_path(arguments.folder),
        columns=columns,
        mask_folder=arguments.masks,
        alpha_mask=arguments.alpha_mask,
        folder_repeats=arguments.folder_repeats,
        source_folders=arguments.sources,
        default_caption=arguments.caption,
        trigger=arguments.trigger,
        question=arguments.question,
        output=arguments.output,
    )
    base = Base(
        arguments.model,
        arguments.dtype,
        arguments.device,
        options.max_memory(arguments),
        arguments.quantize,
        arguments.config,
        arguments.companion,
    )
    reporting = Reporting(
        samples=arguments.samples,
        sample_prompts=arguments.sample_prompt,
        sample_every=arguments.sample_every,
        sample_steps=arguments.sample_steps,
        trackers=arguments.report_to,
        repository=arguments.push_to_hub,
        private=arguments.private,
    )
    reader = choose_reader(arguments.folder, folder_reader, arguments.split, arguments.dataset_config)
    try:
        train(reader, arguments.output, base, settings, reporting, arguments.resume)
    except Stopped as stop:
        return stop.exit_status
    return 0


def _count(text: str) -> int:
    return 0 if text == "0" else options.positive(text)


def _path(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))
