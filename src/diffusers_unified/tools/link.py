"""Write a diffusers folder whose weights stay in the checkpoint that it is made from."""

import os
from pathlib import Path

from ..checkpoints.hub import Repository
from ..loading.component import CheckedLoading
from ..loading.link import LINK_FILE, link_to
from ..loading.loader import list_weights
from ..loading.options import LoadOptions
from ..pipelines import loading, saving
from ..pipelines.model_card import model_card
from ..pipelines.pushing import Destination
from ..pipelines.registry import family_of
from .convert import check_output


def link_checkpoint(
    repository: Repository,
    folder: str | os.PathLike[str],
    options: LoadOptions | None = None,
    destination: Destination | None = None,
) -> None:
    """Every tensor's name and shape is checked, from the headers alone. Of the options, only the dtype is used."""
    options = LoadOptions(dtypes=options.dtypes if options else {})
    root = repository.open()
    target = check_output(folder, root)
    if not loading.is_pipeline(root):
        raise ValueError(
            f"{repository.name} is a language model, which load_streamed opens as it is, with no copy. Remove --link."
        )
    empty = loading.open_pipeline(repository, options)
    pipeline = empty.pipeline
    if not all(isinstance(model, CheckedLoading) for model in empty.models.values()):
        raise ValueError(
            f"{family_of(pipeline).name} is made of diffusers' own classes, which cannot follow a link. "
            f"DiffusionPipeline opens {repository.name} as it is."
        )
    links = {component: link_to(empty.source, component) for component in empty.models}
    checkpoints = [link.checkpoint for link in links.values()]
    if destination is not None and any(isinstance(checkpoint, Path) for checkpoint in checkpoints):
        raise ValueError("A link to a local folder opens on no other machine, so it cannot be pushed. Give a Hub id.")
    with saving.staged_pipeline(pipeline, target) as staging:
        if any(target.glob("[!.]*/*.safetensors")):
            raise FileExistsError(f"{target} holds weights, which a link would replace. Choose a new folder.")
        list_weights(empty.models, empty.source, options)
        destination = destination and destination.create()
        card = model_card(pipeline, destination.repo_id if destination else None, links["transformer"].checkpoint)
        saving.write_small_files(pipeline, staging, target, card)
        for component, link in links.items():
            link.write(staging / component / LINK_FILE)
    if destination is not None:
        destination.upload(target)
