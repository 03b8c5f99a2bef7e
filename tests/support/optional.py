"""Packages that `make test` installs. A missing one fails the run, unless QCONVERT_SKIP_MISSING=1 asks for a skip."""

import importlib
import os

import pytest


def missing(what):
    if os.environ.get("QCONVERT_SKIP_MISSING") == "1":
        pytest.skip(f"needs {what}", allow_module_level=True)
    pytest.fail(f"{what} is not installed. Run `make test`, or set QCONVERT_SKIP_MISSING=1 to skip.", pytrace=False)


def require(module):
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing(error.name)
