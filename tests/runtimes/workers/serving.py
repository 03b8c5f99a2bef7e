"""Answers requests from the tests: one line of JSON in, one line of JSON out."""

import json
import os
import sys
import traceback


def serve(start):
    """`start()` imports the runtime and returns its functions by name."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # runtimes log to the standard output
    functions = start()
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            answer = {"result": functions[name](**arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers)


def describe(error):
    """An exception in one line, with the runtime's line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if "/vllm/" in frame.filename or "/sglang/" in frame.filename]
    frame = (own or frames)[-1]
    place = f"{frame.filename.rpartition('site-packages/')[2]}:{frame.lineno}"
    return f"{type(error).__name__} at {place}: {' '.join(str(error).split())[:400] or frame.line}"
