"""Runs llama.cpp's convert script on many folders in one process, and writes F32 files.

Usage: convert_script.py SOURCE JOBS, where JOBS is a JSON list of [folder, output, options].
The tokenizer is written only with the option "tokenizer".
"""

import json
import sys
from pathlib import Path


def main(source, jobs):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import conversion
    import gguf
    from conversion.base import ModelBase, ModelType, get_model_architecture

    for folder, output, options in json.loads(jobs):
        architecture = get_model_architecture(ModelBase.load_hparams(Path(folder), False), ModelType.TEXT)
        model_class = conversion.get_model_class(architecture)
        model_class.no_mtp = model_class.supports_mtp_export  # as --no-mtp does
        if options.get("fuse_gate_up_exps"):  # llama.cpp loads this for DeepSeek, but the script's table lacks it.
            gguf.MODEL_TENSORS[model_class.model_arch].append(gguf.MODEL_TENSOR.FFN_GATE_UP_EXP)
        merges, has_tokenizer = options.pop("merge_delta_net", False), options.pop("tokenizer", False)
        model = model_class(Path(folder), gguf.LlamaFileType.ALL_F32, Path(output), **options)
        for part in () if has_tokenizer else (model, getattr(model, "impl", model)):
            part.set_vocab = lambda: None  # It refuses any tokenizer whose hash it does not know.
        if not merges:  # The tested build of llama.cpp does not know the merged tensors.
            model._SHARED_INPUT_MERGES = ()
        model.write()


if __name__ == "__main__":
    main(*sys.argv[1:])
