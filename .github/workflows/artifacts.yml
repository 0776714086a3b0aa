# Builds the wheels and archives, and tests them and the crate on real Arm, Windows and macOS.
name: artifacts

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    runs-on: ubuntu-24.04
    container: debian:12
    steps:
      - run: |
          apt-get update
          apt-get install -y build-essential bzip2 ca-certificates curl git python3-pip python3-venv
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: tools/build-artifacts
      - run: tools/test-artifacts linkage linux glibc
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04-arm, platform: linux-aarch64, programs: bin, cc: cc }
          - { runner: macos-15, platform: macos-arm64, programs: bin, cc: cc }
          - { runner: windows-2025, platform: windows-x86_64, programs: Library/bin, cc: gcc }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
        with:
          path: source
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install
        run: |
          python -m pip install --requirement source/tests/artifacts/requirements.txt
          python -m pip install --no-index --no-deps --find-links dist eaves
          python -c 'import shutil, sys; shutil.unpack_archive(sys.argv[1])' dist/eaves-*-${{ matrix.platform }}.*
          mv eaves-*-${{ matrix.platform }} archive
          micromamba create --yes --prefix "$GITHUB_WORKSPACE/llama" -c conda-forge 'llama.cpp=*=cpu*'
      - run: python -m pytest -ra source/tests/artifacts/installed.py
        env:
          ARCHIVE: ${{ github.workspace }}/archive
          LLAMA_BIN: ${{ github.workspace }}/llama/${{ matrix.programs }}
          LLAMA_IS_LINKED: "1"
          CC: ${{ matrix.cc }}
      - run: cargo test --locked -p eaves -p eaves-ggml
        working-directory: source
