"""Loads folders through SGLang's own config, model classes and weight loaders."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from tests.runtimes.workers import comparing, fusions, sglang_stand_ins
from tests.runtimes.workers.serving import serve
from tests.runtimes.workers.tracking import Tracker, nan_for_empty


def _run_now(executor, function, *args, **kwargs):
    """Some loaders use a thread pool, and the tracker sees only its own thread."""
    future = Future()
    future.set_result(function(*args, **kwargs))
    return future


def load(folder, rank, size):
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader import loader
    from sglang.srt.model_loader.utils import set_default_torch_dtype

    sglang_stand_ins.become_rank(rank, size)
    sglang_stand_ins.choose_hopper_methods()
    config, load_config = ModelConfig(folder, trust_remote_code=False, enable_multimodal=True), LoadConfig()
    with set_default_torch_dtype(config.dtype):
        with nan_for_empty():
            model = loader._initialize_model(config, load_config, loader._get_quantization_config(config, load_config))
        with Tracker() as tracker, patch.object(ThreadPoolExecutor, "submit", _run_now):
            tensors = loader.DefaultModelLoader(load_config)._get_all_weights(config, model)
            loader.DefaultModelLoader.load_weights_only(model, tracker.follow(tensors), torch.device("cpu"))
    return model, tracker


def check(folder, reference, rank, size):
    # SGLang builds key and value projections even for Gemma 4's layers that reuse those of another layer.
    return comparing.check(partial(load, rank=rank, size=size), folder, reference, has_spare_parameters=True)


def fused():
    """Every fused set. SGLang leaves a class that it cannot import out of its registry."""
    from sglang.srt.models import registry

    classes = list(registry.ModelRegistry.models.values())
    sets = [*fusions.in_classes(classes), *fusions.in_source(Path(registry.__file__).parent)]
    return {"sets": sets, "classes": len(classes), "not_imported": []}


def start():
    sglang_stand_ins.install()
    return {"check": check, "fused": fused}


if __name__ == "__main__":
    serve(start)
