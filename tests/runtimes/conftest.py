import functools
import json
from contextlib import ExitStack

import pytest
from safetensors.torch import load_file

from tests.runtimes.check import Runtime
from tests.support import gguf_models
from tests.support.families import save_family


@pytest.fixture(scope="session")
def runtime():
    """Returns the process of the runtime with a given name, and starts it on first use."""
    with ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(Runtime(name)))


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """Returns the folder of a family's tiny model."""
    return functools.cache(lambda name: save_source(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Returns the folder of one of `gguf_models.CASES`."""
    return functools.cache(lambda name: gguf_models.save(name, tmp_path_factory.mktemp(name)))


def save_source(name, folder):
    folder = save_family(name, folder)
    if name == "llama4":  # SGLang builds the vision tower only if an index lists it, as the published one does
        weight_map = dict.fromkeys(load_file(folder / "model.safetensors"), "model.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder
