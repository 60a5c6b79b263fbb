"""Two things that the built-in model cannot do, as training folders, and the score of an adapter that learnt one.

cd scripts && python -m builtin_model.lessons write ../examples
cd scripts && python -m builtin_model.lessons score STYLE_ADAPTER EDIT_ADAPTER [--picture FILE]
"""

import argparse
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from diffusers_unified import UnifiedPipeline

from . import language
from .checker import matches
from .scenes import SIDE, Scene, coverage, random_scene, render

EXAMPLES = 16
INSTRUCTION = "add a background"
_PAPER, _LINE = (250, 236, 190), (120, 160, 200)
_SKY, _EARTH = (170, 215, 250), (110, 80, 50)


def on_backdrop(scene: Scene, backdrop: np.ndarray) -> np.ndarray:
    cover = sum(coverage(shape.form, shape.size, shape.place) for shape in scene.shapes)[..., None]
    plain = render(Scene((), scene.background))
    return render(scene) + (1 - cover) * (backdrop / 255 - plain)


def on_graph_paper(scene: Scene) -> np.ndarray:
    paper = np.full((SIDE, SIDE, 3), _PAPER, dtype=np.float32)
    paper[4::8], paper[:, 4::8] = _LINE, _LINE
    return on_backdrop(scene, paper)


def in_a_landscape(scene: Scene) -> np.ndarray:
    land = np.full((SIDE, SIDE, 3), _SKY, dtype=np.float32)
    land[40:] = _EARTH
    return on_backdrop(scene, land)


def _image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray((pixels * 255).round().astype(np.uint8))


def _scenes(seed: str) -> Iterator[Scene]:
    rng = random.Random(seed)
    while True:
        yield Scene(random_scene(rng).shapes, "white")


def training_scenes() -> list[Scene]:
    return list(islice(_scenes("lessons"), EXAMPLES))


def unseen_scenes(count: int) -> list[Scene]:
    """Each has only shapes that differ from every one in the examples."""
    seen = {shape for scene in training_scenes() for shape in scene.shapes}
    return list(islice((scene for scene in _scenes("test") if seen.isdisjoint(scene.shapes)), count))


def _prompt(scene: Scene) -> str:
    return language.caption(scene).removesuffix(" on a white background")


def write(folder: Path) -> None:
    for name in ("graph-paper", "landscape/before"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for index, scene in enumerate(training_scenes()):
        _image(on_graph_paper(scene)).save(folder / "graph-paper" / f"{index:02}.png", optimize=True)
        (folder / "graph-paper" / f"{index:02}.txt").write_text(_prompt(scene) + "\n", encoding="utf-8")
        _image(in_a_landscape(scene)).save(folder / "landscape" / f"{index:02}.png", optimize=True)
        _image(render(scene)).save(folder / "landscape" / "before" / f"{index:02}.png", optimize=True)


def attempt(pipeline: UnifiedPipeline, edits: bool, scenes: list[Scene]) -> tuple[float, list[Image.Image]]:
    pictures, right = [], 0
    for seed, scene in enumerate(scenes):
        call = (INSTRUCTION, _image(render(scene))) if edits else (_prompt(scene),)
        pictures.append(pipeline(*call, generator=torch.Generator().manual_seed(seed)).images[0])
        right += matches(pictures[-1], scene, (in_a_landscape if edits else on_graph_paper)(scene))
    return right / len(scenes), pictures


def score(adapters: list[str], trials: int, picture: Path | None) -> None:
    scenes, rows = unseen_scenes(trials), []
    for edits, adapter in enumerate(adapters):
        pipeline = UnifiedPipeline.from_pretrained()
        pipeline.set_progress_bar_config(disable=True)
        before, plain = attempt(pipeline, bool(edits), scenes)
        pipeline.load_lora_weights(adapter)
        after, adapted = attempt(pipeline, bool(edits), scenes)
        print(f"{'edit' if edits else 'style'}: {before:.0%} before, {after:.0%} after, of {trials}", flush=True)
        rows += [plain[:10], adapted[:10]]
    if picture:
        sheet = Image.new("RGB", (10 * (SIDE + 4) + 4, len(rows) * (SIDE + 4) + 4), (90, 90, 90))
        for y, row in enumerate(rows):
            for x, own in enumerate(row):
                sheet.paste(own, (4 + x * (SIDE + 4), 4 + y * (SIDE + 4)))
        sheet.save(picture, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("write", "score"))
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--picture", type=Path, help="of the first ten trials, before and after")
    args = parser.parse_args()
    if args.action == "write":
        write(Path(args.paths[0]))
    else:
        score(args.paths, args.trials, args.picture)


if __name__ == "__main__":
    main()
