# What it takes to build and run Dunlin. Tests and linters add environments/*.yml.
name: dunlin
channels:
  - conda-forge
dependencies:
  - gxx >=14,<15
  - cmake >=3.25
  - ninja >=1.11
  - pkg-config
  - libhwy >=1.3,<2
  - libboost-headers >=1.84,<2
  - nlohmann_json >=3.11,<4
  - cli11 >=2.4,<3
  - fmt >=11
  - spdlog >=1.14,<2
  - libutf8proc >=2.9,<3
  - pcre2 10.47.*  # its Unicode version must be that of Hugging Face's tokenizers
  - openssl >=3,<4
  - libcurl >=8,<9
  - prometheus-cpp >=1.2,<2
  - libedit >=3.1
  - gtest >=1.14,<2
