"""Make the README's picture with the built-in model.

cd scripts && python -m builtin_model.gallery ../docs/images/builtin-model.png
"""

import sys
import textwrap

import torch
from PIL import Image, ImageDraw, ImageFont

from diffusers_unified import UnifiedPipeline

DRAWINGS = (
    "a red circle",
    "a large green triangle on a black background",
    "a large blue cross next to a small pink square on white",
    "a large orange diamond above a large cyan circle on grey",
    "a large yellow square on the left on a black background",
)
EDITS = ("add a purple circle on the right", "make the square red", "turn the circle into a cross", "remove the square")
TILE, GAP, LABEL = 128, 20, 50


def main() -> None:
    pipeline = UnifiedPipeline.from_pretrained(sys.argv[2] if sys.argv[2:] else None)
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    drawn = [(prompt, pipeline(prompt, generator=generator).images[0]) for prompt in DRAWINGS]
    edited = [("then edit it:", drawn[-1][1])]
    for instruction in EDITS:
        edited.append((instruction, pipeline(instruction, edited[-1][1], generator=generator).images[0]))
    caption = pipeline.generate_text("what is this?", edited[-1][1]).texts[0]

    sheet = Image.new("RGB", (len(drawn) * (TILE + GAP) + GAP, 2 * (TILE + LABEL) + 2 * GAP + 10), (232, 232, 236))
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    for row, tiles in enumerate((drawn, edited)):
        for column, (label, image) in enumerate(tiles):
            left, top = GAP + column * (TILE + GAP), GAP + row * (TILE + LABEL + 6)
            sheet.paste(image.resize((TILE, TILE), Image.Resampling.NEAREST), (left, top))
            pen.multiline_text((left, top + TILE + 3), textwrap.fill(label, 23), fill="black", font=font, spacing=2)
    pen.text((GAP, sheet.height - GAP - 6), f'"what is this?" of the last picture: {caption}', fill="black", font=font)
    sheet.save(sys.argv[1], optimize=True)


if __name__ == "__main__":
    main()
