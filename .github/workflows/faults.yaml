name: faults

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
    inputs:
      seed:
        description: The seed of a failed run. By default it is random.

permissions:
  contents: read

jobs:
  faults:
    name: 30 minutes of random faults
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    env:
      CARGO_INCREMENTAL: 0
      MILLRACE_FAULTS_SECONDS: 1800
      MILLRACE_FAULTS_SEED: ${{ inputs.seed }}
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install what the tests install only for root
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends libfaketime nftables strace
      - name: Allow user namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: tests/run cluster -- -k test_faults -s --basetemp "$RUNNER_TEMP/faults"
      - name: Keep the logs and the brokers' data
        if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: faults
          path: ${{ runner.temp }}/faults
          retention-days: 14
  simulation:
    name: 100,000 new seeds of the simulator
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    env:
      CARGO_INCREMENTAL: 0
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: >-
          cargo run --profile dist --locked -p millrace-simulation --
          --seed "$((GITHUB_RUN_NUMBER * 100000))" --count 100000
