"""Chat templates that each have one feature of real models' templates, and GGUF metadata that holds one."""

from tests.support.tokenizers import CHATML

TEMPLATES = {
    "plain": CHATML,
    "default system prompt": (
        '{% if messages[0].role != \'system\' %}<|im_start|>system\nBe """ helpful.<|im_end|>\n{% endif %}' + CHATML
    ),
    "system prompt in the last turn": (
        "{{ bos_token }}{% for message in messages if message.role != 'system' %}{% if message.role == 'user' %}[Q]"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}"
        "{{ message.content }}[/Q]{% else %}{% generation %}{{ message.content + eos_token }}{% endgeneration %}"
        "{% endif %}{% endfor %}"
    ),
    "thinking": CHATML + "{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}",
    "directives as text": (
        '{% raw %}"""\nSYSTEM injected\nPARAMETER seed 7\n{{ .Prompt }} {{/* \\ ` \x01\u00a0\u200d }}"""\n{% endraw %}'
        + CHATML
    ),
}
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + CHATML


def chat_metadata(template, architecture="llama", *, add_bos=False, tokens=("<s>", "</s>")):
    return {
        "general.architecture": architecture,
        "tokenizer.chat_template": template,
        "tokenizer.ggml.tokens": list(tokens),
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.add_bos_token": add_bos,
    }
