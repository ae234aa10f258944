site_name: fastreg
site_description: Regression for Python with R's answers, at the speed of the hardware
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
validation: { anchors: warn, omitted_files: warn, unrecognized_links: warn }
extra_css: [style.css]

theme:
  name: material
  font: false # the site asks nothing of other hosts
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight, toc.follow]

markdown_extensions:
  - pymdownx.arithmatex: { generic: true, inline_syntax: [dollar], block_syntax: [dollar] }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warnings: false } # one line may describe several arguments
            docstring_section_style: list
            inherited_members: true
            line_length: 90
            members_order: alphabetical
            separate_signature: true
            show_bases: false
            show_docstring_modules: false
            show_labels: false
            show_root_toc_entry: false
            show_source: false
            show_attribute_values: false

nav:
  - Start:
      - index.md
      - tutorial.md
      - translation.md
      - Changelog: changelog.md
  - Guides:
      - least-squares.md
      - inference.md
      - diagnostics.md
      - glm.md
      - pricing.md
      - panels.md
      - robust.md
      - penalised.md
      - selection.md
      - trees.md
      - many-fits.md
      - benchmarking.md
      - scale.md
      - gpu.md
      - saving.md
      - scikit-learn.md
      - jit.md
      - running.md
  - Reference:
      - formulas.md
      - data.md
      - reference/functions.md
      - reference/results.md
      - reference/diagnostics.md
      - reference/metrics.md
      - reference/plots.md
      - reference/jit.md
      - reference/sklearn.md
      - limits.md
      - file-format.md
  - Methods:
      - numerics.md
      - methods.md
      - architecture.md
  - Benchmarks:
      - Method: benchmarks.md
      - Least squares: benchmarks/lm.md
      - Diagnostics: benchmarks/diagnostics.md
      - Penalised paths: benchmarks/penalised.md
      - Penalties on ids and text: benchmarks/shrinkage.md
      - Selection and validation: benchmarks/selection.md
      - GLMs: benchmarks/glm.md
      - Other families: benchmarks/families.md
      - Absorbed effects: benchmarks/absorbed.md
      - Splines and margins: benchmarks/inference.md
      - Robust and quantile fits: benchmarks/robust.md
      - Trees: benchmarks/trees.md
      - Groups and windows: benchmarks/many_fits.md
      - Panels and scans: benchmarks/panels.md
      - Parquet and Dask: benchmarks/scale.md
      - Predicting: benchmarks/predict.md
      - scikit-learn: benchmarks/pipelines.md
      - Small inputs: benchmarks/corners.md
      - Large inputs: benchmarks/large.md
      - Threads: benchmarks/threads.md
      - Soak test: benchmarks/soak.md
      - GPU: benchmarks/gpu.md
