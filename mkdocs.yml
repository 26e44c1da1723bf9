site_name: freebench
site_description: How wrong is a PyTorch training step, and which line is to blame?
site_dir: build/site
use_directory_urls: false
strict: true
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
markdown_extensions: [pymdownx.superfences, {toc: {permalink: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            separate_signature: true
            members_order: source
            heading_level: 3
            filters: ["!^_"]
nav:
  - Start: [index.md, install.md, tutorial.md, recipes.md]
  - Guides:
      - accuracy.md
      - harm.md
      - findings.md
      - rescue.md
      - nans.md
      - fuzz.md
      - quantization.md
      - agreement.md
      - traces.md
      - compiled.md
      - devices.md
      - verify.md
      - record.md
  - Reference: [messages.md, options.md, api.md, report.md, pytest.md, gradients.md, programs.md]
  - How it works: [method.md, memory.md, limits.md, measurements.md, development.md]
  - Coming from msprobe: [msprobe.md, mindspore.md]
