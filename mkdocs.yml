site_name: jetjax
docs_dir: build/manual  # `make docs` fills it.
site_dir: build/site
use_directory_urls: false  # So that the site also works from the file system.

theme:
  name: material
  font: false  # Web fonts would be fetched from a third party.
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: README.md
  - First steps:
      - docs/tutorial.md
      - docs/glossary.md
      - docs/recipes.md
      - docs/demo.md
      - examples/smollm2-diffusion/README.md
  - Generating and serving:
      - docs/generating.md
      - docs/engine.md
      - docs/command-line.md
      - docs/grammars.md
      - docs/server.md
      - docs/operating.md
  - Research:
      - docs/samplers.md
      - docs/decoders.md
      - docs/speculation.md
      - docs/training.md
      - docs/rl.md
      - docs/evaluation.md
  - Models and hardware:
      - docs/models.md
      - docs/quantization.md
      - docs/gpus.md
      - docs/meshes.md
      - docs/clusters.md
      - docs/performance.md
  - Reference:
      - docs/reference/api.md
      - docs/reference/requests.md
      - docs/reference/families.md
      - docs/reference/checkpoints.md
      - docs/reference/jobs.md
      - docs/reference/http.md
      - docs/reference/grammars.md
  - Upgrading:
      - CHANGELOG.md
      - docs/jetengine.md
  - Development:
      - docs/architecture.md
      - docs/kernels.md
      - docs/contributing.md
      - docs/tests.md
