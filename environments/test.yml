# The black-box tests: real clients, and transformers as the oracle.
name: dunlin-test
channels:
  - conda-forge
dependencies:
  - python >=3.12,<3.14
  - pytest >=8
  - openai >=2,<3
  - anthropic >=0.70
  - jsonschema >=4.20
  - httpx >=0.27
  - numpy >=2
  - pytorch-cpu >=2.6
  - safetensors >=0.5
  - transformers >=5.17,<5.18
  - jinja2 >=3.1
  - pexpect >=4.9
  - prometheus_client >=0.20
  - pip
  - pip:
      - selenium>=4.51,<5  # conda-forge's needs a package that it does not build for Arm
      - claude-agent-sdk==0.2.207  # carries Claude Code
      - openai-codex==0.173.0  # carries the Codex program
