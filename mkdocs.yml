site_name: merlin-loader
site_dir: build/docs
strict: true
nav:
  - tutorial.md
  - data.md
  - text-files.md
  - events.md
  - loaders.md
  - operators.md
  - workflows.md
  - embeddings.md
  - distributed.md
  - sharded-tables.md
  - sharded-frameworks.md
  - gpu.md
  - performance.md
  - migrating.md
  - formats.md
  - architecture.md
  - API reference:
      - reference/data.md
      - reference/loaders.md
      - reference/operators.md
      - reference/workflows.md
      - reference/sharded.md
      - reference/warnings.md
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  links:
    anchors: warn
    # Pages link to examples/, which is outside the site. tests/test_docs.py checks every link.
    not_found: ignore
markdown_extensions:
  - tables
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            inherited_members: true
            # Only the members that a page names are public.
            members: false
