"""Loads folders through vLLM's own config, model classes and weight loaders."""

from functools import partial
from pathlib import Path

from tests.runtimes.workers import comparing, fusions, vllm_stand_ins
from tests.runtimes.workers.serving import serve
from tests.runtimes.workers.tracking import Tracker, nan_for_empty


def load(folder, rank, size):
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    vllm_stand_ins.become_rank(rank, size)
    config = EngineArgs(
        model=folder,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=256,
        tensor_parallel_size=size,
        distributed_executor_backend="mp",
        use_tqdm_on_load=False,
    ).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        with nan_for_empty():
            model = initialize_model(config)
        with Tracker() as tracker:
            tensors = get_model_loader(config.load_config).get_all_weights(config.model_config, model)
            model.load_weights(tracker.follow(tensors))
    return model, tracker


def check(folder, reference, rank, size):
    return comparing.check(partial(load, rank=rank, size=size), folder, reference)


def fused():
    """Every fused set, and the classes in the registry that need a GPU or a package that is not installed."""
    import vllm
    from vllm.model_executor.models.registry import ModelRegistry

    classes, not_imported = [], []
    for name, entry in ModelRegistry.models.items():
        try:
            classes.append(entry.load_model_cls())
        except (ImportError, NotImplementedError, AttributeError):
            not_imported.append(name)
    root = Path(vllm.__file__).parent
    sets = [*fusions.in_source(root / "model_executor" / "models"), *fusions.in_source(root / "models")]
    return {"sets": [*fusions.in_classes(classes), *sets], "classes": len(classes), "not_imported": not_imported}


def start():
    vllm_stand_ins.install()
    return {"check": check, "fused": fused}


if __name__ == "__main__":
    serve(start)
