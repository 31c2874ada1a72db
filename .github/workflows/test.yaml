name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.command }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        command:
          - .ci/run lint
          # Some of these mount volumes and make cgroups.
          - sudo --preserve-env env "HOME=$HOME" "PATH=$PATH" tests/run unit simulation cluster
          - tests/run interop bench
          - tests/run e2e
    env:
      CARGO_INCREMENTAL: 0
      MILLRACE_E2E_RIG: kind-stock
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          # The upgrade tests build the last release from the history.
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The tests install kind, kubectl, Helm and two linters with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install what the tests install only for root
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends kcat libfaketime nftables strace
      - name: Allow user namespaces, and watches for four nodes of kind
        run: >-
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          fs.inotify.max_user_instances=512 fs.inotify.max_user_watches=524288
      - run: ${{ matrix.command }}
