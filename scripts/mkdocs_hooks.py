"""Put the README and the contributor's guide, which lie above docs/, into the manual's site."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent


def on_files(files: Files, config: MkDocsConfig) -> None:
    for name in ("README.md", "CONTRIBUTING.md"):
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))


def on_page_markdown(markdown: str, **_: object) -> str:
    """In the site, all pages are in one folder."""
    return markdown.replace("](docs/", "](").replace("](../", "](")
