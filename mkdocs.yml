site_name: jaxest
theme: readthedocs
nav:
  - index.md
  - estimators.md
  - shapes.md
  - names.md
  - inference.md
  - streams.md
  - tuning.md
  - jax.md
  - large-data.md
  - saving.md
  - gpu.md
  - accuracy.md
  - speed.md
  - migrating.md
  - api.md
  - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            members_order: source
            filters: ["!^_", "!core_axes"]
            docstring_options:
              warn_missing_types: false
