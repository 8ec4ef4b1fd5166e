"""A pytest plugin that puts an emulated extension in the place of `masking_fast._cuda`."""

import os

import masking_fast

masking_fast.__path__.insert(0, os.environ["CUDA_SHIM_EXTENSION"])
