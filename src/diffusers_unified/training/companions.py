"""The images that belong to a target image: its input images and its mask, as other trainers lay them out."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .listing import Listing, folded

MASK_LABEL = "-masklabel"  # OneTrainer's
SOURCE_LABEL = "-condlabel"
_GENERATED_FOLDER = "_controls"  # where ai-toolkit keeps the depth maps, poses and masks that it computes
_SOURCE_FOLDER = re.compile(r"controls?(?:[-_ ]?(?:images?|dir|\d+))?")
_MASK_FOLDER = re.compile(r"masks?(?:[-_ ]?(?:images?|dir))?")
_UNCLEAR_FOLDER = re.compile("control|mask|cond|source|input|before|reference|depth|canny|pose")
_UNCLEAR_FILE = re.compile(r"(.+)[-_.](?:mask|control|cond|depth|canny)", re.IGNORECASE)


@dataclass
class Sorting:
    """The images of a folder without metadata, by what their names say that they are."""

    targets: list[Path] = field(default_factory=list)
    source_folders: list[Path] = field(default_factory=list)
    mask_folders: list[Path] = field(default_factory=list)
    unclear_folders: list[Path] = field(default_factory=list)  # their images are among the targets


def is_companion(image: Path, listing: Listing) -> bool:
    """Whether the image's own name says that it is no target."""
    if image.stem.lower().endswith((MASK_LABEL, SOURCE_LABEL)) or image.parent.name == _GENERATED_FOLDER:
        return True
    match = _UNCLEAR_FILE.fullmatch(image.stem)
    return bool(match and listing.images_named(image.parent / match[1]) and not listing.caption_files(image))


def sort_images(images: Sequence[Path], others: Collection[Path], listing: Listing) -> Sorting:
    """A subfolder holds companions if it is named so, has no captions, and its images are named after others."""
    members = defaultdict(list)
    for image in images:
        members[_suspect_folder(image, listing.folder)].append(image)
    stems = {folded(image.stem) for image in (*members[None], *others)}

    sorting = Sorting()
    left_out = set()
    for folder, inside in members.items():
        if folder is None or any(listing.caption_files(image) for image in inside):
            continue
        paired = sum(not stems.isdisjoint(_possible_targets(image.stem)) for image in inside)
        if 2 * paired <= len(inside):
            continue
        if _SOURCE_FOLDER.fullmatch(folder.name.lower()):
            sorting.source_folders.append(folder)
            left_out.update(inside)
        elif _MASK_FOLDER.fullmatch(folder.name.lower()):
            sorting.mask_folders.append(folder)
            left_out.update(inside)
        else:
            sorting.unclear_folders.append(folder)
    sorting.targets = [image for image in images if image not in left_out]
    return sorting


class PairedFolder:
    """A folder with an image under each target's name, or with several that are numbered: NAME_0, NAME_1."""

    def __init__(self, listing: Listing, root: Path, targets: Collection[Path]) -> None:
        self.listing = listing
        self._root = root
        target_stems = {folded(target.stem) for target in targets}
        self._numbered: dict[str, list[tuple[int, Path]]] = defaultdict(list)
        for image in listing.images:
            stem, _, number = image.stem.rpartition("_")
            if stem and number.isdecimal() and folded(image.stem) not in target_stems:
                self._numbered[folded(image.parent / stem)].append((int(number), image))

    def images_for(self, target: Path) -> list[Path]:
        """Under the target's whole path if they are there, or else under the longest end of it."""
        parts = Path(os.path.relpath(target, self._root)).with_suffix("").parts
        for start in range(len(parts)):
            stem = self.listing.folder.joinpath(*parts[start:])
            plain = self.listing.image_named(stem)
            numbered = [image for _, image in sorted(self._numbered.get(folded(stem), []))]
            if plain or numbered:
                return [plain, *numbered] if plain else numbered
        return []


def _suspect_folder(image: Path, root: Path) -> Path | None:
    """The outermost of the image's folders with a name that companions' folders have."""
    for folder in reversed(image.relative_to(root).parents[:-1]):
        if _UNCLEAR_FOLDER.search(folder.name.lower()):
            return root / folder
    return None


def _possible_targets(stem: str) -> set[str]:
    unnumbered, _, number = stem.rpartition("_")
    return {folded(stem), folded(unnumbered)} if number.isdecimal() else {folded(stem)}
