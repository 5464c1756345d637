site_name: accgraal_jax
theme:
  name: readthedocs
plugins:
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
nav:
  - Getting started: index.md
  - Choosing options: choosing.md
  - Recipes: recipes.md
  - How to:
      - Use optax chains: optax.md
      - Sweep and shard: sweeps.md
      - Add constraints and penalties: penalties.md
      - Differentiate a solution: derivatives.md
      - Save and resume: saving.md
      - Move from another library: migrating.md
  - Statuses: statuses.md
  - Limits: limits.md
  - The algorithm: algorithm.md
  - Proofs: proofs.md
  - Benchmarks: benchmarks.md
  - Experiments: experiments.md
  - API reference: api.md
  - Map of the code: contributing.md
  - Changelog: changelog.md
