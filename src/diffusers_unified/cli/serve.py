"""Serve a model through OpenAI's API, to several clients at once."""

import argparse
import ipaddress
import logging
import os
import re
import signal
import socket
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from ..serving.options import ChatImages, Limits, ServerOptions
from . import distributed, options

if TYPE_CHECKING:
    from ..serving.backend import Backend
    from ..serving.server import Server

API_KEY_VARIABLE = "DIFFUSERS_UNIFIED_API_KEY"
_LIBRARIES = ("fastapi", "prometheus_client", "python_multipart", "uvicorn")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_COUNTED_LIMITS = {
    "--max-pixels": ("pixels", "of each generated image"),
    "--max-input-pixels": ("input_pixels", "of a request's images together"),
    "--max-prompt-tokens": ("prompt_tokens", "of a request's text"),
    "--max-new-tokens": ("new_tokens", "of an answer or a thought"),
    "--max-steps": ("steps", "of denoising"),
    "--max-queue": ("queue", "requests that wait; more get a 429"),
    "--max-batch": ("batch", "requests for text that run at once, and as many for images"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_loading_options(parser, "adapter to offer as a model, named after its file or by NAME=FILE; repeatable")
    add("--transformer", metavar="FILE", help="for FLUX.1: a Nunchaku file to take the transformer from")
    add("--step-cache", action="store_true", help="forecast the steps at which little changes")
    add("--prefix-cache", default="2GiB", metavar="SIZE", help="host memory for earlier prompts (default: %(default)s)")
    distributed.add_arguments(parser)

    add("--host", default=ServerOptions.host, help="address to listen on (default: %(default)s)")
    add("--port", type=options.port, default=ServerOptions.port, metavar="N", help="default: %(default)s")
    add("--name", help="the model's name in /v1/models (default: that of -m)")
    add("--api-key", metavar="KEY", help=f"required on every route but /health (default: ${API_KEY_VARIABLE})")
    add(
        "--chat-images",
        choices=get_args(ChatImages),
        default=ServerOptions.chat_images,
        help="when a chat request without `modalities` gets an image instead of text (default: %(default)s)",
    )
    add("--allow-image-folder", action="append", default=[], metavar="FOLDER", help="take file: URLs that lie in it")
    add("--allow-image-host", action="append", default=[], metavar="HOST[:PORT]", help="fetch images from it")
    add("--drain-seconds", type=options.positive, metavar="N", help="the longest wait for requests after SIGTERM")

    add = parser.add_argument_group("limits").add_argument
    add("--max-body-size", default=Limits.body_bytes, metavar="SIZE", help="of a request (default: %(default)s)")
    for flag, (name, meaning) in _COUNTED_LIMITS.items():
        text = f"{meaning} (default: %(default)s)"
        add(flag, dest=name, type=options.positive, default=getattr(Limits, name), metavar="N", help=text)
    add("--max-activation-memory", metavar="SIZE", help="of the running requests (default: what the weights leave)")


def run(arguments: argparse.Namespace) -> None:
    if not all(map(find_spec, _LIBRARIES)):
        raise ValueError('The server needs FastAPI and uvicorn. In the project\'s folder, run: pip install ".[serve]"')
    from ..serving.ranks import follow
    from ..serving.server import Server

    server_options = read_server_options(arguments)
    if distributed.is_first():
        _check_address(server_options)  # before a load that can take hours
    backend = load_backend(arguments, server_options.limits)
    if arguments.verbose:
        logging.getLogger("uvicorn.access").addHandler(logging.StreamHandler())
        logging.getLogger("uvicorn.access").setLevel(logging.INFO)

    previous_handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    try:
        if distributed.is_first():
            server = Server(backend, server_options)
            _drain_on_signal(server)
            server.run(on_ready=lambda url: print(f"{url}/v1", flush=True))
        else:
            for number in _STOP_SIGNALS:  # torchrun signals every rank, but the first needs the others to drain
                signal.signal(number, signal.SIG_IGN)
            follow(backend)
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _drain_on_signal(server: "Server") -> None:
    """A second signal stops it at once."""

    def drain(*_: object) -> None:
        server.drain()
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.default_int_handler)

    for number in _STOP_SIGNALS:
        signal.signal(number, drain)


def read_server_options(arguments: argparse.Namespace) -> ServerOptions:
    from ..memory.budget import parse_bytes

    api_key = os.environ.get(API_KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise ValueError("The API key is empty, or has a space or a character outside ASCII. Choose another.")
    folders = tuple(Path(folder).expanduser() for folder in arguments.allow_image_folder)
    for folder in folders:
        if not folder.is_dir():
            raise NotADirectoryError(f"--allow-image-folder names {folder}, which is not a folder.")
    for host in arguments.allow_image_host:
        if "/" in host:
            raise ValueError(f"--allow-image-host is {host!r}. Give only the host, as in images.example.com.")

    activation_memory = arguments.max_activation_memory
    limits = Limits(
        body_bytes=parse_bytes(arguments.max_body_size),
        activation_bytes=None if activation_memory is None else parse_bytes(activation_memory),
        **{name: getattr(arguments, name) for name, _ in _COUNTED_LIMITS.values()},
    )
    return ServerOptions(
        host=arguments.host,
        port=arguments.port,
        api_key=api_key,
        limits=limits,
        chat_images=arguments.chat_images,
        image_folders=folders,
        image_hosts=tuple(host.lower() for host in arguments.allow_image_host),
        drain_seconds=arguments.drain_seconds,
    )


def _check_address(server: ServerOptions) -> None:
    family = socket.AF_INET6 if ":" in server.host else socket.AF_INET
    try:
        with socket.create_server((server.host, server.port), family=family) as listening:
            address = ipaddress.ip_address(listening.getsockname()[0])
    except (OSError, TypeError):
        raise OSError(
            f"Cannot listen on {server.host} at port {server.port}. Give a --host that is one of this machine's "
            "addresses, and a --port that is free."
        ) from None
    if server.api_key is None and not address.is_loopback:
        warnings.warn(f"Anyone who can reach {server.host} can use this server. Give --api-key.", stacklevel=1)


def load_backend(arguments: argparse.Namespace, limits: Limits) -> "Backend":
    from ..engine.prefix_cache import PrefixCache
    from ..memory.budget import parse_bytes
    from ..pipelines.loading import is_pipeline
    from ..pipelines.unified import UnifiedPipeline
    from ..serving.backend import NamedAdapter
    from ..serving.language_backend import LanguageBackend
    from ..serving.pipeline_backend import PipelineBackend
    from .language_model import check_language_model, load_language_model

    name = arguments.name or _model_name(arguments.model)
    cache_bytes = parse_bytes(arguments.prefix_cache)
    adapters = {}
    for index, (given, scale) in enumerate(arguments.lora):
        adapter_name, path = _split_adapter(given)
        if adapter_name == name or adapter_name in adapters:
            raise ValueError(f"Two models would be named {adapter_name!r}. Name the adapter with --lora NAME={path}.")
        adapters[adapter_name] = NamedAdapter(options.adapter_name(index), scale)
        arguments.lora[index] = (path, scale)

    repository = options.repository(arguments)
    if not is_pipeline(repository.open()):
        if arguments.step_cache or arguments.transformer:
            raise ValueError("A language model generates no images. Remove --step-cache and --transformer.")
        tokenizer = check_language_model(repository, arguments)
        cache = PrefixCache(cache_bytes) if cache_bytes else None
        return LanguageBackend(load_language_model(repository, arguments), tokenizer, cache, name, adapters, limits)

    parallel = distributed.parallel_config(arguments, "sequence" if arguments.transformer else "tensor")
    replacements = {"transformer": arguments.transformer} if arguments.transformer else None
    pipeline = options.load_pipeline(arguments, None, parallel, replacements)
    if arguments.step_cache:
        pipeline.enable_step_cache()
    if cache_bytes and isinstance(pipeline, UnifiedPipeline):
        pipeline.enable_prefix_cache(cache_bytes)
    return PipelineBackend(pipeline, name, adapters, limits)


def _model_name(model: str | None) -> str:
    """Clients need not learn where a local model lies."""
    if model is None:
        return "builtin"
    path = os.path.expanduser(model)
    return _stem(path) if os.path.exists(path) else model


def _split_adapter(given: str) -> tuple[str, str]:
    """Its name and its source."""
    named = re.fullmatch(r"([\w.-]+)=(.+)", given)
    if named and not os.path.exists(given):
        return named[1], named[2]
    return _stem(given), given


def _stem(path: str) -> str:
    return Path(os.path.abspath(path)).name.removesuffix(".safetensors").removesuffix(".gguf")
