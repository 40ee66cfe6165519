# `make docs` builds this site into site/. Every page in docs/ must be listed under nav.
site_name: chain-trainer
strict: true
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]
extra_css: [site.css]
plugins:
  # A key is found whether or not a page writes it with its section or a value.
  - search: {separator: '[\s\-.,=+]+'}
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Start:
      - Overview: index.md
      - install.md
      - tutorial.md
      - recipes.md
      - from-lightning.md
      - from-fleet.md
  - Fine-tune:
      - fine-tuning.md
      - chat-data.md
      - lora.md
      - tasks.md
      - images.md
  - Train well and fast:
      - pretraining.md
      - optimizers.md
      - ema.md
      - precision.md
      - compile.md
      - sweeps.md
  - Use the result:
      - commands.md
      - compression.md
      - run-folder.md
  - Fit a larger model:
      - large-models.md
      - planning.md
      - memory.md
      - sharding.md
      - parallelism.md
  - Use many machines:
      - cluster.md
      - slow-links.md
      - asynchronous.md
      - gpu.md
  - Resume:
      - resume.md
      - object-storage.md
      - trust.md
  - Extend:
      - python-api.md
      - own-block.md
      - architecture.md
  - Look something up:
      - reference.md
      - config.md
      - data.md
      - blocks.md
      - compatibility.md
      - performance.md
      - public-api.md
