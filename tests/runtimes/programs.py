"""Where the tests find llama.cpp and Ollama. `make test-runtimes` installs them in the virtual environment's folder.

To use other installations, set QCONVERT_LLAMA_CPP or QCONVERT_OLLAMA to the folder that holds `bin`, and
QCONVERT_LLAMA_CPP_SOURCE to a checkout of llama.cpp.
"""

import os
import subprocess
import sys
from pathlib import Path

INSTALLED = Path(sys.prefix) / "programs"


def _find(variable, folder, file):
    path = Path(os.environ.get(variable) or INSTALLED / folder).absolute() / file
    if not path.is_file():
        raise FileNotFoundError(f"There is no {path}. Run `make test-runtimes`, or set {variable}.")
    return path


def run(*command):
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def llama_cpp(program: str) -> Path:
    """One of llama.cpp's programs, such as "llama-tokenize"."""
    return _find("QCONVERT_LLAMA_CPP", "llama.cpp", f"bin/{program}")


def ollama() -> Path:
    return _find("QCONVERT_OLLAMA", "ollama", "bin/ollama")


def llama_cpp_source() -> Path:
    """The folder of convert_hf_to_gguf.py, with the `conversion` and `gguf-py` folders that it imports."""
    return _find("QCONVERT_LLAMA_CPP_SOURCE", "llama.cpp-source", "convert_hf_to_gguf.py").parent
