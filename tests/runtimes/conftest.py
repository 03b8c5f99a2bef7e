import functools
from contextlib import ExitStack

import pytest

from tests.runtimes.check import Runtime
from tests.support.families import save_family

# The published configs have these, and the runtimes need them.
_OVERRIDES = {
    "deepseek_v3": {"topk_method": "noaux_tc", "moe_layer_freq": 1, "scoring_func": "sigmoid"},
    "qwen3_vl_moe": {"norm_topk_prob": True},
}
_OVERRIDES |= {"nemotron_h": {"n_groups": 8}}
_OVERRIDES |= {name: {"full_attention_interval": 2} for name in ("qwen3_next", "qwen3_5", "qwen3_5_moe")}


@pytest.fixture(scope="session")
def runtime():
    """Returns the process of the runtime with a given name, and starts it on first use."""
    with ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(Runtime(name)))


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """Returns the folder of a family's tiny model."""
    return functools.cache(lambda name: save_family(name, tmp_path_factory.mktemp(name), **_OVERRIDES.get(name, {})))
