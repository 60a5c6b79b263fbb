name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # PyPI's torch for Linux is a CUDA build of several GB. It runs on the CPU, but needs the room.
      - name: Free disk space
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # .ci/run installs a browser only as root, and the web UI's tests would skip in silence without one.
      - name: Check that the runner has a browser
        run: chromium --version || google-chrome --version
      - name: Tests, types and style
        run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"
