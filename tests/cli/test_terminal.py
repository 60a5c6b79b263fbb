import io
import logging
import random
import sys
import unicodedata
import warnings
from argparse import Namespace
from contextlib import redirect_stderr, redirect_stdout

import pytest
from tqdm import tqdm

from diffusers_unified.cli import options
from diffusers_unified.cli.main import main, run_command
from diffusers_unified.cli.terminal import printable
from tests import tiny

SET_TITLE, SPELLED = "\x1b]0;hello\x07", r"\x1b]0;hello\x07"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown_by(command, stream_class=Terminal):
    stdout, stderr = stream_class(), stream_class()
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            command()
        except SystemExit:
            assert "error" in stderr.getvalue()
    return stdout.getvalue(), stderr.getvalue()


def test_only_control_characters_change():
    rng = random.Random(0)
    alphabet = [*map(chr, range(0x100)), "\udc9b", "猫", "🦊", "\u200d"]
    for _ in range(300):
        text = "".join(rng.choices(alphabet, k=8))
        controls = {character for character in text if unicodedata.category(character) in ("Cc", "Cs")} - {*"\t\n"}
        assert controls.isdisjoint(printable(text))
        assert (printable(text) == text) == (not controls)


@pytest.mark.parametrize("stream_class", [Terminal, io.StringIO], ids=["terminal", "pipe"])
def test_whatever_a_command_prints_warns_logs_or_raises_stays_text(stream_class):
    def run(_):
        print(SET_TITLE)
        warnings.simplefilter("always")
        warnings.warn(SET_TITLE, stacklevel=1)
        logging.getLogger("diffusers_unified").info(SET_TITLE)
        sys.stderr.writelines([SET_TITLE, "\x1b[1;34mwandb\x1b[0m\n"])
        raise ValueError(f"\x1b[8m{SET_TITLE}")

    stdout, stderr = shown_by(lambda: run_command(Namespace(run=run, verbose=True)), stream_class)
    assert stdout == (SPELLED if stream_class is Terminal else SET_TITLE) + "\n"
    lines = [f"warning: {SPELLED}", SPELLED, f"{SPELLED}wandb", rf"diffusers-unified: error: \x1b[8m{SPELLED}"]
    assert stderr.splitlines() == lines


def test_progress_bars_are_untouched():
    def run(_):
        with tqdm(total=2, bar_format="{n}") as outer, tqdm(total=2, bar_format="{n}", leave=False):
            outer.update()

    _, stderr = shown_by(lambda: run_command(Namespace(run=run, verbose=False)))
    assert "\x1b[A" in stderr and stderr == shown_by(lambda: run(None))[1]


@pytest.mark.parametrize(
    "arguments",
    [["generate", "a fox", "-i"], ["generate", "a fox"], ["train", "-o", "out"], ["plan"], ["check"]],
    ids=" ".join,
)
def test_a_file_name_in_an_error_stays_text(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = "".join(shown_by(lambda: main([*arguments, f"./photo{SET_TITLE}.png"])))
    assert "hello" in shown and "\x1b" not in shown and "\x07" not in shown


def test_an_answer_stays_text(sensenova, dictate, monkeypatch):
    monkeypatch.setattr(options, "load_pipeline", lambda *_: sensenova)
    dictate(sensenova, f"a{SET_TITLE}\rb<|im_end|>")
    stdout, _ = shown_by(lambda: main(["chat", "hello", "-m", str(tiny.CHECKPOINTS / tiny.SENSENOVA)]))
    assert stdout == rf"a{SPELLED}\rb" + "\n"
