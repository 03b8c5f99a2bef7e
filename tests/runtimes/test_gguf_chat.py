"""SmolLM2-135M-Instruct answers and stops in llama.cpp and in Ollama, with the commands that the summary prints."""

import shlex

import pytest
from transformers import AutoTokenizer

import qconvert
from tests.runtimes.ollama_server import ollama_server
from tests.runtimes.programs import llama_cpp, run

pytestmark = pytest.mark.hub
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
MAX_TOKENS = 200


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return qconvert.quantize(MODEL, tmp_path_factory.mktemp("chat") / "it's here", runtime="ollama")


def test_llama_cli(report):
    program, *arguments = shlex.split(report.loading[1])
    options = ("--single-turn", "-p", QUESTION, "--temp", "0", "-n", str(MAX_TOKENS), "-c", "512", "-t", "1")
    printed = run(llama_cpp(program), *arguments, *options, "--offline", "--simple-io", "--no-warmup")
    answer = printed.partition(QUESTION)[2].partition("[ Prompt")[0]
    assert "Paris" in answer and "<|" not in answer and len(answer.split()) < MAX_TOKENS / 2


def test_ollama(report, tmp_path):
    with ollama_server(tmp_path) as ollama:
        create, chat = report.loading[0].split(" && ")
        ollama.shell(create, tmp_path)
        answer = ollama.shell(chat, tmp_path, QUESTION)  # sampled, so only its form is known
        assert answer.strip() and "<|" not in answer
        messages = [{"role": "user", "content": QUESTION}]
        options = {"temperature": 0, "num_predict": MAX_TOKENS, "num_thread": 1}
        for expected, next_question in (("Paris", "And what is the capital of Italy?"), ("Rome", "")):
            reply = ollama.post("chat", model=chat.split()[-1], messages=messages, options=options)
            assert reply["done_reason"] == "stop" and expected in reply["message"]["content"]
            assert "<|" not in reply["message"]["content"]
            prompt = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(messages, add_generation_prompt=True)
            assert reply["prompt_eval_count"] == len(prompt["input_ids"])
            messages += [reply["message"], {"role": "user", "content": next_question}]
