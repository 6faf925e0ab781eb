name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    # The guests' kernels and the tests' tools are Debian 12's. eBPF and cgroups need the runner's own namespaces.
    container:
      image: rust:1.95-bookworm
      options: --privileged --pid=host --cgroupns=host
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: git config --global --add safe.directory '*'
      - run: cargo xtask test
