site_name: sbs-decode
site_description: Distinct sequences from any Hugging Face model, as an exact sample without replacement
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site can also be read from disk

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How to:
      - Translate and rerank: how-to/translate.md
      - Evaluate a model: how-to/evaluate.md
      - Benchmark a language model: how-to/benchmark.md
      - Get structured output: how-to/structured-output.md
      - Make synthetic data: how-to/synthetic-data.md
      - Get n-best lists from Whisper: how-to/whisper.md
      - Recommend from a catalogue: how-to/catalogue.md
      - Sample from vLLM: how-to/vllm.md
      - Train for a reward: how-to/rl.md
  - Explanations:
      - How it works: how-it-works.md
      - The distribution: distribution.md
      - Estimators: estimators.md
      - distinct.md
      - vllm.md
      - Sampling designs: designs.md
      - Other beams: beams.md
      - Architecture: architecture.md
  - Reference:
      - Python API: api.md
      - Commands: command.md
      - Experiment commands: experiments.md
      - Models: models.md
      - Devices: devices.md
      - Changelog: CHANGELOG.md
      - Contributing: CONTRIBUTING.md
  - Results:
      - results/index.md
      - results/when-to-use.md
      - Speed and memory: performance.md
      - results/diversity.md
      - results/estimation.md
      - results/error.md
      - results/intervals.md
      - results/uses.md
      - results/constraints.md
      - results/costs.md
      - results/architectures.md
not_in_nav: /custom_generate/README.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [scripts/mkdocs_hooks.py]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins: [search]
