"""Write a publisher's checkpoint as a diffusers folder. It takes the arguments of `diffusers-unified convert`."""

import sys

from diffusers_unified.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["convert", *sys.argv[1:]]))
