name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  check:
    runs-on: ubuntu-24.04
    # The Containerfile's own compiler and C library, so that the binary can go into the image.
    container: rust:1.95-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: apt-get update && apt-get install --yes python3-venv && rustup component add clippy rustfmt
      # The cluster's part needs cgroup v1, which these runners lack.
      - run: .ci/run lint rust e2e
      - run: IMAGE="ghcr.io/${GITHUB_REPOSITORY,,}" scripts/package release
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: release

  macos:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install 1.95 --profile minimal && cargo +1.95 build --locked

  publish:
    if: github.ref_type == 'tag'
    needs: check
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          name: release
          path: ${{ runner.temp }}/release
      - name: Check that the tag is the release's version
        run: test -f "$RUNNER_TEMP/release/rouse-${GITHUB_REF_NAME#v}.tgz"
      - name: Push the images and the chart
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,} version=${GITHUB_REF_NAME#v} binary=$RUNNER_TEMP/binary
          mkdir "$binary"
          tar -C "$binary" --strip-components 1 -xzf "$RUNNER_TEMP"/release/*.tar.gz
          cp /etc/ssl/certs/ca-certificates.crt "$binary"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          build=(docker buildx build --push --file Containerfile --build-context "binary=$binary")
          "${build[@]}" --tag "$image:$version" .
          "${build[@]}" --tag "$image:$version-cuda" --build-arg BASE=nvidia/cuda:12.8.1-runtime-ubuntu24.04 .
          helm push "$RUNNER_TEMP/release/rouse-$version.tgz" "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes "$RUNNER_TEMP"/release/*
