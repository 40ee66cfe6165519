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
plugins: [search]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - recipes.md
      - from-lightning.md
      - from-fleet.md
  - Train and fine-tune:
      - fine-tuning.md
      - pretraining.md
      - tasks.md
      - chat-data.md
      - lora.md
      - config.md
      - commands.md
      - sweeps.md
  - Fit a larger model:
      - large-models.md
      - planning.md
      - memory.md
      - sharding.md
      - parallelism.md
  - Train faster:
      - performance.md
      - compile.md
      - gpu.md
  - Use many machines:
      - cluster.md
      - slow-links.md
  - Resume:
      - resume.md
      - object-storage.md
      - trust.md
  - Extend:
      - python-api.md
      - own-block.md
      - architecture.md
  - Reference:
      - reference.md
      - blocks.md
      - compatibility.md
      - public-api.md
