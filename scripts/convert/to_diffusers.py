"""Write a publisher's checkpoint, of any supported family, as a diffusers folder.

It holds one tensor in memory at a time, and gives the same files as loading the pipeline and saving it.
"""

import argparse

from diffusers_unified.cli.main import Parser, run_command


def convert(arguments: argparse.Namespace) -> None:
    from diffusers_unified.checkpoints.hub import Source
    from diffusers_unified.pipelines.saving import convert_checkpoint

    source = Source(arguments.model, revision=arguments.revision)
    convert_checkpoint(source, arguments.output, arguments.dtype, arguments.max_shard_size)
    print(arguments.output)


if __name__ == "__main__":
    parser = Parser(description=__doc__)
    parser.add_argument("model", help="folder or Hub id")
    parser.add_argument("output", help="folder to write")
    parser.add_argument("--revision")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="default: the checkpoint's")
    parser.add_argument("--max-shard-size", default="5GB")
    parser.set_defaults(run=convert)
    raise SystemExit(run_command(parser.parse_args()))
