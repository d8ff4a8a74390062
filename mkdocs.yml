site_name: jaxinv
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # Each reference entry lists its public members, so internal methods are hidden by default.
            members: false
            show_if_no_docstring: true
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            docstring_options:
              warnings: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Tutorial: index.md
  - Models:
      - priors.md
      - points.md
      - sphere.md
      - likelihoods.md
      - responses.md
      - extending.md
  - Estimators:
      - estimators.md
      - wiener.md
      - fitting.md
      - variational.md
      - sampling.md
      - least-squares.md
      - tweedie.md
      - kalman.md
  - Usage:
      - accuracy.md
      - data.md
      - files.md
      - devices.md
      - speed.md
      - nifty.md
  - Development:
      - architecture.md
  - Reference:
      - reference/priors.md
      - reference/fields.md
      - reference/responses.md
      - reference/likelihoods.md
      - reference/wiener.md
      - reference/status.md
      - reference/fitting.md
      - reference/diagnostics.md
      - reference/variational.md
      - reference/sampling.md
      - reference/least-squares.md
      - reference/tweedie.md
      - reference/kalman.md
      - reference/files.md
      - reference/plotting.md
