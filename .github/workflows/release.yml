# Builds the sdist, builds the wheels from it, and tests both. It publishes nothing: they are the run's artifacts.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - run: pipx run twine check --strict dist/*
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz

  # pyproject.toml says how each wheel is built, repaired and tested.
  wheel:
    needs: sdist
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        python: [cp310, cp311, cp312, cp313, cp314, cp315]
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: sdist
      - run: pipx run cibuildwheel==4.4.0 --only ${{ matrix.python }}-manylinux_x86_64 ./*.tar.gz
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.python }}
          path: wheelhouse/*.whl

  oldest:
    name: The sdist, on the oldest versions that we claim
    needs: sdist
    runs-on: ubuntu-latest
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: sdist
      - run: pipx install uv
      - name: Install
        run: |
          tar --extract --file ./*.tar.gz --strip-components 1
          uv venv --python 3.10
          uv pip install --resolution lowest-direct --requirements pyproject.toml --extra train
          uv pip install ./*.tar.gz hypothesis pytest tensorboard
          rm -r masking_fast masking_fast.egg-info
      - run: .venv/bin/masking-fast demo
      - run: .venv/bin/python -m pytest -q tests/{backends/conformance,data,io,train} tests/test_{cli,docs,import,mask}.py
