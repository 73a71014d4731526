name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          # The last one becomes `python3`.
          python-version: |
            3.13
            3.12
            3.11
      # The tests across hosts make network namespaces, which only root may do.
      - run: sudo env "PATH=$PATH" .ci/run
