# What pip needs to fetch environments/xgrammar.txt, as it asks a source package's build backend for its version.
name: dunlin-pip
channels:
  - conda-forge
dependencies:
  - python >=3.12,<3.14
  - pip >=24
  - scikit-build-core >=0.10
  - setuptools-scm >=8.1
