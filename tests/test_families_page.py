"""The manual's table of families says what tests/runtimes checks."""

from tests.support.optional import require

require("transformers")

from tests.runtimes.table import PAGE, cell, page  # noqa: E402


def test_the_page_is_up_to_date():
    assert PAGE.read_text() == page(), "Run `python -m tests.runtimes.table`."


def test_only_vllm_cases_that_passed_on_a_gpu_count_as_run():
    passed = ["llama3-fp8", "llama3-w8a8-calibrated", "qwen3-awq"]
    assert cell("vllm", "llama3", passed) == "**Run**: `w8a8`, `fp8`<br>Loaded: all others"
    assert cell("sglang", "llama3", passed) == cell("vllm", "phi3", passed) == "Loaded: all"
