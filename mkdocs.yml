# The manual's site. scripts/docs builds it, and it loads nothing from other hosts.
site_name: Stoker
site_description: Fast, exactly resumable data loading for machine-learning training
use_directory_urls: false # The built pages then also open straight from the disk.
exclude_docs: |
  *.py
  __pycache__/
watch: [src/stoker, examples, CHANGELOG.md, CONTRIBUTING.md]
hooks: [docs/theme/hooks.py]
extra_css: [theme/style.css]
extra:
  generator: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: |
  /license.md
  /examples/*.md

theme:
  name: material
  font: false
  favicon: theme/icon.svg
  icon:
    logo: material/fire
  features:
    - content.code.copy
    - navigation.footer
    - navigation.tabs
    - navigation.top
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: custom
      accent: deep orange
      toggle: { icon: material/weather-night, name: Switch to dark colours }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: custom
      accent: deep orange
      toggle: { icon: material/weather-sunny, name: Switch to light colours }

markdown_extensions:
  - admonition
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # These are the anchors that GitHub makes, so a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            extensions: [docs/theme/docstrings.py]
            inherited_members: false
            line_length: 80
            members: false # Each class lists its public members; tests/test_api.py checks them.
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Concepts: concepts.md
      - Installation: reference/installation.md
      - Benchmarks: benchmarks.md
      - What has not been tested: untested.md
  - Guides:
      - guides/image-classification.md
      - guides/vision-recipes.md
      - guides/detection.md
      - guides/language.md
      - guides/speech.md
      - guides/tables.md
      - guides/manifests.md
      - guides/object-storage.md
      - guides/many-gpus.md
      - guides/migrating.md
      - guides/extending.md
  - Formats:
      - formats/shards.md
      - formats/folders.md
      - formats/detection.md
      - formats/tables.md
      - formats/text.md
      - formats/json.md
      - formats/tokens.md
      - formats/tfrecord.md
      - formats/recordio.md
      - formats/energon.md
  - Reference:
      - reference/datasets.md
      - reference/loader.md
      - reference/images.md
      - reference/augmentation.md
      - reference/annotations.md
      - reference/media.md
      - reference/spectrograms.md
      - reference/tensors.md
      - reference/joining.md
      - reference/blending.md
      - reference/packing.md
      - reference/tokenizing.md
      - reference/indexing.md
      - reference/remote.md
      - reference/distributed.md
      - reference/transformers.md
      - reference/gpu.md
      - reference/cli.md
      - reference/mlio.md
  - API:
      - api/index.md
      - api/datasets.md
      - api/loader.md
      - api/features.md
      - api/augment.md
      - api/errors.md
      - api/extend.md
      - api/compat.md
      - api/mlio.md
  - Project:
      - architecture.md
      - contributing.md
      - changelog.md
      - Example scripts: examples/index.md
