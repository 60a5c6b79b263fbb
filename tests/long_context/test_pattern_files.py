import copy
import json
import random
from pathlib import Path

import pytest
import torch

from diffusers_unified import enable_sparse_attention, search_attention_patterns
from diffusers_unified.cli.main import main
from diffusers_unified.long_context.pattern_file import read_patterns
from diffusers_unified.long_context.patterns import AShape, BlockSparse, Dense, VerticalSlash, make_pattern
from diffusers_unified.long_context.search import choose_patterns
from tests import tiny
from tests.long_context import reference
from tests.long_context.language_models import build, save_with_tokenizer, snapshot, tokens
from tests.peak_memory import peak_bytes

VERSION_1 = Path(__file__).with_name("patterns-v1.json")
STREAM = ["stream_llm", 4, 30, 0.99]


def written(tmp_path, contents):
    (path := tmp_path / "patterns.json").write_text(json.dumps(contents), encoding="utf-8")
    return path


def test_a_version_1_file_loads():
    assert read_patterns(VERSION_1, build().config) == [
        [AShape(64, 128), VerticalSlash(32, 100), BlockSparse(2), Dense()],
        [VerticalSlash(128, 100)] * 4,
    ]


def test_minferences_files_load_as_they_are(tmp_path):
    first = {"3": ["vertical_and_slash", 30, 800, 336], "0": STREAM, "1": ["block_sparse", 8, 1, 0.5]}
    model, ids = build(), tokens(300)
    assert read_patterns(written(tmp_path, [first, {}]), model.config) == [
        [AShape(4, 30), BlockSparse(100), VerticalSlash(1000, 6096), VerticalSlash(30, 800)],
        [VerticalSlash(1000, 6096)] * 4,
    ]
    enable_sparse_attention(model, "a-shape", sink=4, window=30, min_length=0)
    by_name = model(ids).logits
    enable_sparse_attention(model, str(written(tmp_path, [dict.fromkeys("0123", STREAM)] * 2)), min_length=0)
    assert torch.equal(model(ids).logits, by_name)


OWN = json.loads(VERSION_1.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ([{}] * 3, "it has 3 layers, and the model has 2"),
        ([{"31": STREAM}, {}], "names head '31', and the model has 4 heads"),
        ([dict.fromkeys("01", STREAM)] * 2, "it has 2 heads, and the model has 4"),
        ([{"0": ["retrieval", 1, 1, 1]}, {}], "a head is"),
        ([{"0": ["stream_llm", 1, "x", 1]}, {}], "`window` is 'x'"),
        ([1, 2], "a layer is of type int"),
        ({"vocab_size": 1}, "expected MInference's list"),
        (OWN | {"format_version": 2}, "its version is 2, and this release reads version 1"),
        (OWN | {"model": OWN["model"] | {"model_type": "qwen2"}}, "made for model_type = 'qwen2'"),
        (OWN | {"layers": [OWN["layers"][0], []]}, "it has 0 heads"),
        (OWN | {"layers": [[{"pattern": "tri-shape"}] * 4] * 2}, "'tri-shape' is not a pattern"),
    ],
)
def test_a_file_for_another_model_or_a_damaged_one_is_refused(contents, message, tmp_path):
    with pytest.raises(ValueError, match=f"patterns.json is not a pattern file for this model: .*{message}"):
        enable_sparse_attention(build(), written(tmp_path, contents))


def test_other_mistakes_with_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="neither a pattern nor a file"):
        enable_sparse_attention(build(), tmp_path / "missing.json")
    with pytest.raises(ValueError, match="`window` does not apply to a pattern file"):
        enable_sparse_attention(build(), VERSION_1, window=3)
    (tmp_path / "cut.json").write_bytes(VERSION_1.read_bytes()[:99])
    with pytest.raises(ValueError, match=r"cut\.json is not a pattern file"):
        enable_sparse_attention(build(), tmp_path / "cut.json")
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(2**26)
    with pytest.raises(ValueError, match="it has 64 MiB"):
        enable_sparse_attention(build(), tmp_path / "weights")


ODD_VALUES = [None, True, -1, 0, 1, 2, 299, 10**30, 0.5, float("nan"), "", "7", "a\n" * 999, [], [[]], {}, {"a\n": 1}]


def damaged(contents, rng):
    """With one value replaced, dropped or given another key, or with some bytes changed."""
    if rng.random() < 0.25:
        data = json.dumps(contents).encode()
        start = rng.randrange(len(data))
        inserted = rng.choice([b"", rng.randbytes(2), b"[" * 9999, b"9" * 5000])
        return data[:start] + inserted + data[start + rng.choice([0, 1, 9, len(data)]) :]
    top, places = [copy.deepcopy(contents)], []
    pending = [top]
    for parent in pending:
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            pending += [parent[key]] if isinstance(parent[key], dict | list) else []
    parent, key = rng.choice(places)
    if parent is top or rng.random() < 0.7:
        parent[key] = rng.choice(ODD_VALUES)
    elif (value := parent.pop(key)) and isinstance(parent, dict):
        parent[rng.choice([key + "0", "-1", "window", "\n" * 999])] = value
    return json.dumps(top[0]).encode()


MINFERENCE = [{"0": STREAM, "1": ["vertical_and_slash", 30, 50, 1], "3": ["block_sparse", 8, 1, 1]}, {"2": STREAM}]


@pytest.mark.parametrize("contents", [OWN, MINFERENCE], ids=["own", "minference"])
def test_a_randomly_damaged_file_either_works_or_gets_one_clear_line(contents, tmp_path):
    rng, model, ids, path = random.Random(0), build(), tokens(300), tmp_path / "patterns.json"
    refused, working = 0, set()
    for _ in range(400):
        path.write_bytes(damaged(contents, rng))
        try:
            enable_sparse_attention(model, path, min_length=0)
        except ValueError as error:
            (line,) = str(error).splitlines()
            assert line.startswith(f"{path} is not a pattern file for this model: ")
            assert "diffusers-unified search" in line and len(line) < len(str(path)) + 400
            refused += 1
        else:
            if (found := str(read_patterns(path, model.config))) not in working:
                working.add(found)
                assert model(ids).logits.isfinite().all()
    assert refused > 200 and len(working) > 5


def test_the_search_finds_the_pattern_that_a_head_has():
    torch.manual_seed(0)
    keys, numbers = torch.nn.functional.normalize(torch.randn(2048, 32), dim=1), torch.arange(2048)
    topics = torch.nn.functional.normalize(torch.randn(32, 32), dim=1)
    recalled = (torch.rand(32) * torch.arange(32)).long()
    heads = [
        (40 * keys[torch.randint(8, (2048,)) * 60], keys, "vertical-slash"),  # scattered columns
        (40 * topics[recalled[numbers // 64]], topics[numbers // 64], "block-sparse"),
    ]
    for queries, own_keys, expected in heads:
        (entry,) = choose_patterns(queries[None], own_keys, 1.0, recall=0.95)
        assert entry["pattern"] == expected
        assert entry["work"] < 0.3
        kept = reference.mask(make_pattern(entry["pattern"], entry["budget"]), queries, own_keys, 1.0)
        weights = (queries @ own_keys.T).masked_fill(numbers > numbers[:, None], -torch.inf).softmax(-1)
        assert entry["recall"] == pytest.approx((weights * kept).sum(1)[512:-64].mean().item(), abs=0.02)


def test_the_search_takes_memory_linear_in_the_length():
    short, long = (
        peak_bytes(lambda length=length: choose_patterns(torch.randn(1, length, 8), torch.randn(length, 8), 1.0, 0.9))
        for length in (2048, 8192)
    )
    assert long < min(4.2 * short, 8192**2 / 2)


def test_a_search_leaves_the_model_alone_and_a_higher_recall_comes_closer_to_dense(tmp_path):
    model, ids, done = build("granite", attention_multiplier=0.05), tokens(1100), []
    before, dense = snapshot(model), model(ids).logits
    low = search_attention_patterns(model, ids, tmp_path / "low.json", recall=0.1, callback=done.append)
    assert (snapshot(model), done) == (before, [0, 1])
    enable_sparse_attention(model, tmp_path / "low.json")
    assert search_attention_patterns(model, ids[0].tolist(), tmp_path / "low.json", recall=0.1) == low
    low_error = (model(ids).logits - dense).norm()
    search_attention_patterns(model, ids, tmp_path / "high.json", recall=1)
    enable_sparse_attention(model, tmp_path / "high.json")
    assert 0 < (model(ids).logits - dense).norm() < low_error / 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["high.json", "low.json"]
    with pytest.raises(ValueError, match="expected one sequence"):
        search_attention_patterns(model, tokens(1100, batch=2), tmp_path / "low.json")


@pytest.fixture
def language_model(tmp_path):
    return save_with_tokenizer(build(), tmp_path / "model")


@pytest.fixture
def search(tmp_path):
    (tmp_path / "sample.txt").write_text("a red dog " * 1200, encoding="utf-8")
    options = [tmp_path / "sample.txt", "-o", tmp_path / "found.json", "--length", 1030]
    return lambda model, *more: main(["search", *map(str, [model, *options, *more])])


def test_the_command_searches_a_language_model(search, language_model, tmp_path, capsys):
    assert search(language_model) == 0
    assert "At 1030 tokens they keep" in capsys.readouterr().out
    assert len(read_patterns(tmp_path / "found.json", build().config)) == 2


def test_the_command_searches_a_pipeline(search, name, pipe, tmp_path):
    assert search(tiny.CHECKPOINTS / name, "--dtype", "float32") == 0
    assert Dense() not in read_patterns(tmp_path / "found.json", pipe.transformer.config)[-1]
    with pytest.raises(ValueError, match="made for model_type"):
        enable_sparse_attention(build(), tmp_path / "found.json")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--length", 50], "The sample has 50 tokens"),
        (["--recall", 90], "`recall` is 90"),
        (["-o", "no/such/folder.json"], "does not exist"),
        (["-o", "."], "is a folder"),
    ],
)
def test_the_command_finds_mistakes_before_it_reads_weights(search, language_model, more, message, capsys):
    (language_model / "model.safetensors").unlink()
    assert search(language_model, *more) == 2
    assert message in capsys.readouterr().err
