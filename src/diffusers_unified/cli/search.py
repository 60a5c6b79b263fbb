"""Find a sparse attention pattern for each head of a model, from a long sample of text."""

import argparse
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="folder or Hub id of a transformers language model, or of a pipeline")
    add("text", type=Path, help="a UTF-8 file like the prompts to come")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the pattern file to write")
    add("--length", type=options.positive, metavar="N", help="use the first N tokens (default: all)")
    add(
        "--recall", type=float, default=0.9, help="the share of its attention that each head should keep (default: 0.9)"
    )
    options.add_memory_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from tqdm.auto import tqdm
    from transformers import AutoTokenizer

    from .. import UnifiedPipeline, load_streamed
    from ..checkpoints.hub import Repository
    from ..checkpoints.text import read_text
    from ..loading.causal_lm import empty_causal_lm
    from ..loading.options import LoadOptions
    from ..long_context.interface import find_decoder
    from ..long_context.search import check_search, search_attention_patterns
    from ..pipelines.loading import is_pipeline, open_pipeline

    # Everything is checked on the model without its weights, which can take hours to download.
    text = read_text(arguments.text.expanduser())
    source = Repository(arguments.model)
    output = arguments.output.expanduser()
    folder = source.open()
    load: Callable[..., object]
    if is_pipeline(folder):
        load = UnifiedPipeline.from_pretrained
        empty = open_pipeline(source, LoadOptions()).pipeline
        tokenizer = empty.tokenizer
    else:
        load = load_streamed
        empty = empty_causal_lm(folder, None)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    config = find_decoder(empty).config
    ids = tokenizer.encode(text, verbose=False)[: arguments.length]
    limit = getattr(config, "max_position_embeddings", len(ids))
    if len(ids) > limit:
        raise ValueError(f"The sample has {len(ids)} tokens, and this model reads at most {limit}. Lower --length.")
    check_search(len(ids), arguments.recall, output)

    model = load(
        arguments.model,
        dtype=arguments.dtype,
        quantization_config=arguments.quantize,
        device_map="auto",
        max_memory=options.max_memory(arguments),
    )
    with tqdm(total=config.num_hidden_layers, unit="layer", disable=None) as progress:
        found = search_attention_patterns(
            model, ids, output, recall=arguments.recall, callback=lambda _: progress.update()
        )
    heads = []
    for layer in found["layers"]:
        heads.extend(layer)
    pattern_counts = Counter(head["pattern"] for head in heads)
    kinds = ", ".join(f"{count} {name}" for name, count in pattern_counts.most_common())
    recall = fmean(head["recall"] for head in heads)
    work = fmean(head["work"] for head in heads)
    print(
        f"{output}: {kinds}. At {len(ids)} tokens they keep {recall:.0%} of the attention for {work:.0%} of the work."
    )
