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
    container:
      # The RDMA tests boot Debian 12's kernel, and need its pyverbs, which is built for Python 3.11.
      image: python:3.11-bookworm
      # Tests make network namespaces, use IPv6 on loopback, and expect orphans to be reaped.
      options: --privileged --init --shm-size 4g --sysctl net.ipv6.conf.all.disable_ipv6=0
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # .ci/pythons gets the other versions of Python with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run
