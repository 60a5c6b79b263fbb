site_name: diffusers-unified
site_description: Run and fine-tune unified image-and-text models with the Hugging Face stack
use_directory_urls: false

theme:
  name: material
  font: false  # so that a page contacts no other host
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

nav:
  - Start:
      - Overview: README.md
      - install.md
      - status.md
  - Generate, edit and chat:
      - cli.md
      - api.md
      - app.md
      - serving.md
      - inpainting.md
  - Models:
      - models.md
      - single-files.md
      - flux.md
      - other-models.md
      - builtin-model.md
  - Memory and speed:
      - memory.md
      - quantization.md
      - step-cache.md
      - parallel.md
      - long-context.md
  - Adapt and share:
      - lora.md
      - training.md
      - training-data.md
      - transformers.md
      - hub.md
  - When it goes wrong:
      - troubleshooting.md
      - check.md
  - Reference:
      - reference.md
      - features.md
      - limits.md
      - formats.md
      - benchmarks.md
  - Work on the code:
      - CONTRIBUTING.md
      - architecture.md
      - gpu.md

# With --strict, each of these warnings is an error.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [scripts/mkdocs_hooks.py]

markdown_extensions:
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # the source is read, and torch is never imported
            docstring_section_style: list
            heading_level: 3
            members: false
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
