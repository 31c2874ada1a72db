name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yaml

  build:
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    env:
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build the image
        run: |
          image=millrace:${GITHUB_REF_NAME#v}
          docker build -t "$image" -f deploy/Dockerfile .
          test "$(docker run --rm "$image" --version)" = "millrace ${GITHUB_REF_NAME#v}"
          mkdir release
          docker save "$image" | gzip >"release/millrace-${GITHUB_REF_NAME#v}-image-$(uname -m).tar.gz"
      - name: Archive the image's binary
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
          docker cp "$(docker create "millrace:${GITHUB_REF_NAME#v}"):/usr/local/bin/millrace" "$RUNNER_TEMP"
          deploy/archive "$RUNNER_TEMP/millrace" release
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: release

  draft:
    needs: [test, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: release
          merge-multiple: true
      - uses: azure/setup-helm@v4
      - name: Package the chart
        run: |
          helm package charts/millrace --destination release
          test -f "release/millrace-${GITHUB_REF_NAME#v}.tgz"
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        working-directory: release
        run: |
          sha256sum millrace-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes ./*
