"""Model cards name the right base, repository and licence, and their snippets run."""

import html
import random
import re

import peft
import pytest
import torch
from diffusers import DiffusionPipeline
from huggingface_hub import ModelCard, snapshot_download

from diffusers_unified import UnifiedPipeline
from diffusers_unified.cli.main import main
from diffusers_unified.pipelines.card_text import LOCATION_PLACEHOLDER, code_span
from tests import tiny
from tests.long_context.language_models import build, save_with_tokenizer
from tests.lora.test_adapters import keyed, random_pairs
from tests.marks import no_official_prompt

pytestmark = no_official_prompt
CUSTOM_LICENCE = "---\nlicense: other\nlicense_name: my-terms\nlicense_link: TERMS.md\n---\nMine."


def pushed(hub, repository):
    return ModelCard(hub.repositories[repository]["README.md"].decode())


def run_snippet(card, location=LOCATION_PLACEHOLDER):
    names = {}
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1].replace(LOCATION_PLACEHOLDER, location), names)
    return names


def adapt(pipe):
    pipe.load_lora_weights(keyed(random_pairs(pipe)))
    return pipe


@pytest.fixture
def fine_tune(hub, tmp_path):
    UnifiedPipeline.from_pretrained(base_model="maker/original").save_pretrained(tmp_path / "fine-tune")
    hub.publish("maker/fine-tune", tmp_path / "fine-tune")
    return "maker/fine-tune"


@pytest.mark.parametrize("way", ["push_to_hub", "save_pretrained", "saved before", "convert"])
def test_a_pushed_card_loads_its_own_repository(hub, fine_tune, tmp_path, way):
    pipe = UnifiedPipeline.from_pretrained(fine_tune, quantization_config="int8")
    if way == "saved before":
        UnifiedPipeline.from_pretrained().save_pretrained(tmp_path / "out")
    if way == "push_to_hub":
        pipe.push_to_hub("me/int8")
    elif way == "convert":
        assert (
            main(["convert", fine_tune, str(tmp_path / "out"), "--quantize", "int8", "--push-to-hub", "me/int8"]) == 0
        )
    else:
        pipe.save_pretrained(tmp_path / "out", push_to_hub=True, repo_id="me/int8")
    card = pushed(hub, "me/int8")
    assert (card.data.base_model, card.data.base_model_relation) == (fine_tune, "quantized")
    assert run_snippet(card)["image"].size == (64, 64)


def test_the_licence_and_the_tasks_are_the_checkpoints(hub, flux, tmp_path):
    base = tiny.copy("hunyuan-image-3-base", tmp_path / "base")
    sensenova = tiny.copy(tiny.SENSENOVA, tmp_path / "sensenova")
    for folder in (base, sensenova):
        (folder / "README.md").write_text(CUSTOM_LICENCE, encoding="utf-8")
    hub.publish("maker/terms", sensenova)
    for name, checkpoint in {"base": base, "terms": "maker/terms", "flux": flux}.items():
        UnifiedPipeline.from_pretrained(checkpoint).push_to_hub(f"me/{name}")
        assert f'from_pretrained("me/{name}")' in pushed(hub, f"me/{name}").text
    assert pushed(hub, "me/base").data.license_name == "tencent-hunyuan-community"
    assert pushed(hub, "me/base").data.tags == ["diffusers-unified"]
    assert "image-to-image" in pushed(hub, "me/terms").data.tags
    assert pushed(hub, "me/terms").data.license_link == "https://huggingface.co/maker/terms/blob/main/TERMS.md"
    assert "Apache" not in pushed(hub, "me/terms").text


def test_a_language_models_card(hub, tmp_path):
    save_with_tokenizer(build(num_hidden_layers=1), tmp_path / "model")
    (tmp_path / "model" / "README.md").write_text("---\nlicense: mit\n---\n", encoding="utf-8")
    hub.publish("maker/words", tmp_path / "model")
    assert (
        main(["convert", "maker/words", str(tmp_path / "out"), "--quantize", "int8", "--push-to-hub", "me/words"]) == 0
    )
    card = pushed(hub, "me/words")
    assert (card.data.base_model, card.data.license) == ("maker/words", "mit")
    assert isinstance(run_snippet(card)["model"], torch.nn.Module)


def test_pushing_back_keeps_the_base_and_an_edited_card(hub, fine_tune):
    pipe = UnifiedPipeline.from_pretrained(fine_tune)
    pipe.push_to_hub(fine_tune)
    assert pushed(hub, fine_tune).data.base_model == "maker/original"
    edited = hub.repositories[fine_tune]["README.md"].replace(b"A toy", b"My toy")
    hub.repositories[fine_tune]["README.md"] = edited
    pipe.push_to_hub(fine_tune)
    assert hub.repositories[fine_tune]["README.md"] == edited


@pytest.mark.parametrize("way", ["id", "snapshot", "standard loader", "rebuilt"])
def test_an_adapter_names_the_model_that_it_was_made_on(fine_tune, tmp_path, way):
    loader = DiffusionPipeline if way == "standard loader" else UnifiedPipeline
    pipe = loader.from_pretrained(snapshot_download(fine_tune) if way == "snapshot" else fine_tune)
    if way == "rebuilt":
        pipe = type(pipe)(**pipe.components)
    adapt(pipe).save_lora_weights(tmp_path / "adapter")
    card = ModelCard.load(tmp_path / "adapter" / "README.md")
    assert (card.data.base_model, card.data.base_model_relation) == (fine_tune, "adapter")
    assert f'from_pretrained("{fine_tune}", dtype=' in card.text
    assert peft.PeftConfig.from_pretrained(tmp_path / "adapter").base_model_name_or_path == fine_tune


def test_an_adapters_snippet_opens_the_same_commit_and_file(hub, fine_tune, tmp_path):
    commit = hub.commit(fine_tune)
    pipe = adapt(UnifiedPipeline.from_pretrained(fine_tune, revision=commit, cache_dir=tmp_path / "cache"))
    pipe.save_lora_weights(tmp_path / "adapter", weight_name="style.safetensors")
    card = ModelCard.load(tmp_path / "adapter" / "README.md")
    assert f'revision="{commit}"' in card.text
    result = run_snippet(card, (tmp_path / "adapter").as_posix())["result"]
    assert result == pipe("a red circle", generator=tiny.seeded()).images[0]


def test_a_local_fine_tune_is_not_passed_off_as_its_base(fine_tune, tmp_path):
    adapt(UnifiedPipeline.from_pretrained(tmp_path / "fine-tune")).save_lora_weights(tmp_path / "adapter")
    text = (tmp_path / "adapter" / "README.md").read_text(encoding="utf-8")
    assert 'from_pretrained("BASE_MODEL_FOLDER"' in text and str(tmp_path) not in text


@pytest.mark.filterwarnings("ignore:.*outside the vocabulary")
def test_the_trigger_is_shown_and_the_base_is_named_after_training(fine_tune, tmp_path):
    markdown = pytest.importorskip("markdown_it").MarkdownIt()
    (tmp_path / "data").mkdir()
    tiny.photo(64, 64).save(tmp_path / "data" / "a.png")
    options = ["--caption", "a red circle", "--trigger", "<cat-toy>", "--steps", "1", "--samples", "0", "-m", fine_tune]
    assert main(["train", str(tmp_path / "data"), "-o", str(tmp_path / "out"), *options]) == 0
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert (card.data.base_model, card.data.instance_prompt) == (fine_tune, "<cat-toy>")
    assert "trigger <code>&lt;cat-toy&gt;</code>" in markdown.render(card.text)


def test_any_text_stays_text():
    markdown = pytest.importorskip("markdown_it").MarkdownIt()
    rng = random.Random(0)
    pieces = ["`", "``", "<b>", "*", "_", "\\", "[a](b)", "&amp;", "\n\n# ", "a", "{x}"]
    for _ in range(200):
        text = "".join(rng.choices(pieces, k=5)).strip()
        shown = re.fullmatch(r"<p>Use <code>([^<]*)</code>\.</p>\n", markdown.render(f"Use {code_span(text)}."))
        assert html.unescape(shown[1]) == text.replace("\n", " ")
