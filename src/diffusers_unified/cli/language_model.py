"""`chat` with a language model of transformers."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..checkpoints.hub import Repository
from ..checkpoints.settings import Settings
from ..engine.prefix_cache import PrefixCache
from ..loading.causal_lm import empty_causal_lm, load_causal_lm
from ..tools.conversation import Messages, chat_inputs, check_chats, generate_reusing, open_tokenizer
from . import distributed, options
from .printing import Printer

_MAX_NEW_TOKENS = 1024


def start_chat(repository: Repository, arguments: argparse.Namespace) -> Callable[[Messages], str]:
    """Load the model, and return the function that prints and returns its answer."""
    if arguments.image:
        raise ValueError("`chat` gives a language model only text. Remove -i, or use load_streamed with its processor.")
    tokenizer = check_language_model(repository, arguments)
    system = [{"role": "system", "content": arguments.system_prompt}] if arguments.system_prompt else []
    chat_inputs(tokenizer, [*system, {"role": "user", "content": "?"}], arguments.think)

    model = load_language_model(repository, arguments)
    torch.manual_seed(options.seeded_generator(arguments).initial_seed())
    limit = arguments.max_new_tokens or model.generation_config.max_new_tokens or _MAX_NEW_TOKENS
    cache = PrefixCache(arguments.prefix_cache) if arguments.question is None else None

    def answer(messages: Messages) -> str:
        inputs = chat_inputs(tokenizer, [*system, *messages], arguments.think).to(model.device)
        printer = Printer(tokenizer, sys.stdout, keep_special=False)
        tokens = generate_reusing(model, cache, inputs, max_new_tokens=limit, streamer=printer)
        new_tokens = tokens[0, inputs["input_ids"].shape[1] :]
        return str(tokenizer.decode(new_tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    return answer


def check_language_model(repository: Repository, arguments: argparse.Namespace) -> PreTrainedTokenizerBase:
    """Before the weights are fetched, which can take hours. Returns the tokenizer."""
    if distributed.parallel_config(arguments):
        raise ValueError("A language model runs in one process. Remove --parallel, and start it without torchrun.")
    folder = repository.open()
    check_chats(empty_causal_lm(folder, None))
    return open_tokenizer(folder)


def load_language_model(repository: Repository, arguments: argparse.Namespace) -> PreTrainedModel:
    """With the adapters of --lora."""
    load_options = options.load_options(arguments)
    adapters = [(_adapter_folder(name), scale) for name, scale in arguments.lora]
    model = load_causal_lm(repository, repository.open(), load_options)
    _add_adapters(model, adapters)
    return model


def _adapter_folder(name: str) -> Path:
    repository = Repository(name)
    folder = repository.open()
    if Settings.read(folder / "adapter_config.json").get("peft_type", str) != "LORA":
        raise ValueError(f"{name} is not a LoRA adapter. Load it in Python, with peft.")
    if not repository.is_local:
        repository.download(["adapter_model.safetensors"], folder)
    if not (folder / "adapter_model.safetensors").is_file():
        raise FileNotFoundError(f"{name} has no adapter_model.safetensors. Give a folder that peft saved.")
    return folder


def _add_adapters(model: PreTrainedModel, adapters: list[tuple[Path, float]]) -> None:
    """In place."""
    from peft import PeftConfig, PeftModel
    from peft.tuners.lora import LoraLayer

    if not adapters:
        return
    names = [options.adapter_name(index) for index in range(len(adapters))]
    wrapper = PeftModel(model, PeftConfig.from_pretrained(str(adapters[0][0])), names[0])
    for name, (folder, scale) in zip(names, adapters, strict=True):
        result = wrapper.load_adapter(folder, name, torch_device=str(model.device), device_map={"": model.device})
        if misfits := result.missing_keys + result.unexpected_keys:
            raise ValueError(f"{folder} does not fit this model, as at {misfits[0]}. Use the model it was trained on.")
        for layer in model.modules():
            if isinstance(layer, LoraLayer):
                layer.set_scale(name, scale)
    wrapper.base_model.set_adapter(names)
    wrapper.eval()
