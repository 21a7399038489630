site_name: leanstep
site_dir: build/site
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start here: index.md
  - Tutorial: tutorial.md
  - Training:
      - existing-models.md
      - recommenders.md
      - dynamic-tables.md
      - optimizers.md
      - memory.md
      - offload.md
      - checkpoints.md
      - distributed.md
      - gpu.md
      - tracing.md
  - Shipping:
      - quantization.md
      - quantization-export.md
      - quantization-convert.md
  - Background:
      - catch-up.md
      - comparison.md
      - benchmarks.md
      - architecture.md
  - API reference:
      - api/leanstep.md
      - api/optim.md
      - api/nn.md
      - api/ops.md
      - api/qat.md
      - api/distributed.md
      - api/testing.md

markdown_extensions:
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            show_root_toc_entry: false
            show_source: false
            show_bases: false
