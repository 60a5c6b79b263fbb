"""Every snippet of the manual runs, with small models on a mock Hub under the real ones' names."""

import ast
import os
import re
import shlex
import shutil
from contextlib import nullcontext
from importlib import import_module

import pytest
from safetensors.torch import save_file

import diffusers_unified
from benchmarks.__main__ import COMMANDS as ALL_BENCHMARKS
from benchmarks.toy_training import COMMANDS
from diffusers_unified import UnifiedPipeline
from diffusers_unified.cli.main import build_parser, main
from diffusers_unified.pipelines.loading import BUILTIN_MODEL
from tests import tiny
from tests.long_context.language_models import build, save_with_tokenizer
from tests.lora.test_adapters import keyed, random_pairs

FILES = [tiny.ROOT / "README.md", tiny.ROOT / "CONTRIBUTING.md", *sorted((tiny.ROOT / "docs").glob("*.md"))]
PAGES = {page.name: page for page in FILES}
HUNYUAN = {
    "tencent/HunyuanImage-3.0-Instruct": "hunyuan-image-3-instruct",
    "tencent/HunyuanImage-3.0-Instruct-Distil": "hunyuan-image-3-distil",
}
SENSENOVA = [f"sensenova/SenseNova-{release}-MoT" for release in ("U1-A3B", "U1.5-8B", "U1.6-8B")]
ADAPTERS = "sensenova/SenseNova-U1.5-8B-MoT-LoRAs"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# These wait for a browser or a client, or need a file that only their own tests can make.
ONLY_PARSED = re.compile(r"^app|^serve|--transformer|--parallel|--companion|FOLDER")
RUN_ELSEWHERE = ("long-context.md", "serving.md")  # their Python runs beside the feature's tests
# Random weights never end a thought or an answer, so their texts are cut short, as is all else that is slow.
BRIEFLY = {
    r"^train": "--steps 1 --samples 0 --resolution 32",
    r"^check": "--size 64x64 --steps 1",
    r"^chat.*granite": "--max-new-tokens 4",
    r"^generate.*FLUX": "--size 16x16 --steps 2",
    r"^generate.*(?i:hunyuan)": "--max-new-tokens 2 --steps 1",
}
# The built-in model knows few words, and the small FLUX.1 is slow at its default size.
REPLACEMENTS = {
    'schnell", device_map="auto")\nimage = pipe(': 'schnell")\nimage = pipe(height=16, width=16, prompt=',
    "a lighthouse at dusk": "a red circle",
    "make it winter": "make it blue",
    "a poster of the water cycle": "draw a green square and describe it",
}
# The built-in model has the architecture of U1, and stands in for later releases.
WARNINGS = {"lora.md": "few-step adapter|was distilled from", "models.md": "this checkpoint is older"}


def snippets(page, language):
    text = PAGES[page].read_text(encoding="utf-8")
    for old, new in REPLACEMENTS.items():
        text = text.replace(old, new)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(page):
    lines = re.sub(r"\\\n\s*", "", "".join(snippets(page, "sh")))
    return re.findall(r"(?:^|/|-m )diffusers[-_]unified ([a-z]+\b[^>#[\n]*)", lines, re.MULTILINE)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory, flux):
    folder, adapter = tmp_path_factory.mktemp("stand-ins"), keyed(random_pairs(UnifiedPipeline.from_pretrained()))
    save_with_tokenizer(build(num_hidden_layers=1), folder / "language")
    (folder / "adapters").mkdir()
    save_file(adapter, folder / "adapters" / "SenseNova-U1.5-8B-MoT-LoRA-8step-V2.safetensors")
    models = dict.fromkeys(SENSENOVA, BUILTIN_MODEL) | {GRANITE: folder / "language"}
    for hub_id, name in HUNYUAN.items():
        models[hub_id] = tiny.copy(name, folder / name)
        (models[hub_id] / "system_prompt.py").write_text('unified_system_prompt_en = "Draw."', encoding="utf-8")
    models |= dict.fromkeys(["black-forest-labs/FLUX.1-dev", "black-forest-labs/FLUX.1-schnell"], flux)
    return models | {ADAPTERS: folder / "adapters"}


@pytest.fixture
def workplace(stand_ins, hub, tmp_path, monkeypatch):
    for name, folder in stand_ins.items():
        hub.publish(name, folder)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny.ROOT / "examples", "examples")
    shutil.copytree("examples/graph-paper", "my-images")
    shutil.copy(next(stand_ins[ADAPTERS].iterdir()), "ink.safetensors")
    shutil.copy(BUILTIN_MODEL / "transformer" / "model.safetensors", "sensenova.safetensors")
    for name in ("book.txt", "sample.txt"):
        (tmp_path / name).write_text("a red dog " * 350, encoding="utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page, "python") and page not in RUN_ELSEWHERE])
def test_the_python_snippets_run_in_order(page, workplace):
    names = {}
    with pytest.warns(UserWarning, match=WARNINGS[page]) if page in WARNINGS else nullcontext():
        for snippet in snippets(page, "python"):
            exec(snippet, names)
    if page == "api.md":
        assert "blue circle" in names["edited"].texts[0] and len(names["story"].images) == 1


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_the_commands_run_in_order(page, workplace):
    for command in commands(page):
        arguments = shlex.split(command.replace("$MODEL", SENSENOVA[-1]).replace("MODEL", GRANITE))
        for pattern, options in BRIEFLY.items():
            if re.search(pattern, command):
                arguments += options.split()
        if ONLY_PARSED.search(command) or ("FLUX" in command and "svdquant" in command):
            build_parser().parse_args(arguments)
        else:
            assert main(arguments) == 0, command


def test_the_training_commands_are_those_that_were_measured():
    assert [command.strip() for command in commands("training.md") if "examples/" in command] == [*COMMANDS.values()]
    assert COMMANDS["paper"] in map(str.strip, commands("README.md"))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text(encoding="utf-8")):
        file = PAGES[page].parent / target if target else PAGES[page]
        assert os.path.exists(file), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings]


def test_one_command_reruns_every_benchmark_that_the_docs_name():
    named = {name for page in PAGES.values() for name in re.findall(r"benchmarks\.(?!md)\w+", page.read_text("utf-8"))}
    assert named == set(re.findall(r"benchmarks\.\w+", str(ALL_BENCHMARKS)))
    assert all(callable(import_module(name).main) for name in named - {"benchmarks.step_cache_flux"})  # needs its peer


def test_the_reference_has_every_public_name():
    documented = re.findall(r"^::: diffusers_unified\.(\w+)", PAGES["reference.md"].read_text("utf-8"), re.MULTILINE)
    assert sorted(documented) == diffusers_unified.__all__


def strings_in(file):
    """With "…" for each field of an f-string."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    messages = "\n".join(text for file in (tiny.ROOT / "src").rglob("*.py") for text in strings_in(file))
    quotes = re.findall(r"^> (.*)", PAGES["troubleshooting.md"].read_text(encoding="utf-8"), re.MULTILINE)
    assert quotes
    assert [quote for quote in quotes if quote not in messages] == []
