"""The `--small` mode, which runs a benchmark's code at tiny sizes."""

import argparse

LABEL = "Small sizes: this run only shows that the benchmark works. These are not the figures of the docs."


def parse_arguments(parser: argparse.ArgumentParser, **small_defaults: object) -> argparse.Namespace:
    """Adds `--small`, under which options that are not given take `small_defaults`."""
    parser.add_argument("--small", action="store_true", help="run at tiny sizes, only to see that it works")
    if parser.parse_args().small:
        parser.set_defaults(**small_defaults)
        print(LABEL, flush=True)
    return parser.parse_args()
