"""A pytest plugin that puts an emulated extension in the place of `masking_fast._cuda`."""

import os

import masking_fast

masking_fast.__path__.insert(0, os.environ["CUDA_SHIM_EXTENSION"])


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="also run the tests that emulators usually skip")


def pytest_collection_modifyitems(config, items):
    if config.getoption("large"):
        for item in items:
            item.own_markers[:] = [marker for marker in item.own_markers if marker.name != "large"]
