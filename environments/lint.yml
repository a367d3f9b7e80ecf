# Linters and type checkers. Formatters change between releases, so these are held to one.
name: dunlin-lint
channels:
  - conda-forge
dependencies:
  - python >=3.11,<3.14
  - clang-tools 22.*
  - clang-22  # the built-in headers that clang-tidy needs
  - ruff 0.16.*
  - mypy >=2,<3
  - shellcheck >=0.10
