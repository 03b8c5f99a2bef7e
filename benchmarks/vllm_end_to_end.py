"""Converts models for vLLM, runs them in it, and compares its log-probabilities with those of transformers.

    python -m benchmarks.vllm_end_to_end [--model FOLDER] [--only PATTERN]

It needs a GPU and vLLM, and exits with 1 if a case fails. docs/benchmarks.md describes the method.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.table import print_table
from benchmarks.vllm_cases import FAMILY_CASES, FLOAT, FLOAT_LIMIT, KNOWN_FAULTS, OWN_MODEL_CASES, Case

Result = dict[str, Any]
"""What `vllm_measure.measure` returns, or an "error"."""
_HEADINGS = ["Case", "From the decoded files", "Limit", "Float noise", "From the original", "Result"]


def run_case(case: Case, options: argparse.Namespace) -> Result:
    log = options.logs / f"{case.id}.log"
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
        arguments = json.dumps([case, scratch, options.model and str(options.model.absolute())])
        try:
            subprocess.run(
                [sys.executable, "-u", "-m", "benchmarks.vllm_measure", arguments],
                cwd=Path(__file__).parents[1],
                env=os.environ | ({"OMP_NUM_THREADS": "1"} if options.jobs > 1 else {}),
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=options.timeout,
                check=True,
            )
            result: Result = json.loads((Path(scratch) / "result.json").read_text())
        except subprocess.TimeoutExpired:
            result = {"error": f"no result in {options.timeout} s"}
        except subprocess.CalledProcessError as error:
            raised = re.findall(r"\w+(?:Error|Exception)\b(?::.*|$)", log.read_text(errors="replace"), re.MULTILINE)
            result = {"error": raised[-1][:200] if raised else f"exit status {error.returncode}"}
        print(json.dumps(result), file=output)
    print(f"{case.id}: {result.get('error') or format(result['from_decoded'], '.4f')}", file=sys.stderr, flush=True)
    return result


def judge(case: Case, results: dict[Case, Result]) -> tuple[bool, list[str]]:
    """Whether the case did what it must, and its row of the table. A comparison with NaN fails it."""
    result, noise = results[case], results[Case(case.family, FLOAT)].get("from_decoded", math.nan)
    if "error" in result:
        return False, [case.id, "", "", "", "", f"FAILED: {result['error']}"]
    distance, limit = result["from_decoded"], case.limit(noise)
    figures = [f"{value:.4f}" for value in (distance, limit, noise, result["from_original"])]
    if not noise <= FLOAT_LIMIT:
        return False, [case.id, *figures, "FAILED: vLLM and transformers disagree on the unquantized model"]
    passed = distance > limit if case.damage else distance <= limit
    verdict = ("detected" if passed else "NOT DETECTED") if case.damage else ("passed" if passed else "FAILED")
    return passed, [case.id, *figures, verdict]


def in_running_order(cases: list[Case]) -> list[Case]:
    """The first user of each slow kernel starts at once, and the others last, when they will find it in the cache."""
    seen: set[str] = set()
    ranks = {}
    for case in cases:
        ranks[case] = 0 if case.slow_kernels - seen else 2 if case.slow_kernels else 1
        seen |= case.slow_kernels
    return sorted(cases, key=ranks.__getitem__)


def _parse_options() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, help="a model's folder, with its tokenizer, in place of the tiny models")
    parser.add_argument("--only", type=re.compile, default="", help="a regular expression for the names of the cases")
    parser.add_argument("--jobs", type=int, help="cases at once. Default: one for each core, or 1 with --model")
    parser.add_argument("--timeout", type=int, default=1800, help="seconds for each case")
    parser.add_argument("--logs", type=Path, help="a folder for each case's log. Default: a new temporary one")
    parser.add_argument("--record", type=Path, help="a JSON file to write, with the cases that passed")
    options = parser.parse_args()
    listed = OWN_MODEL_CASES if options.model else FAMILY_CASES
    if options.model and not (options.model / "config.json").is_file():
        parser.error(f"{options.model} has no config.json. --model takes a local folder.")
    if not (cases := [case for case in listed if options.only.search(case.id)]):
        parser.error(f"--only matches none of: {', '.join(case.id for case in listed)}")
    if find_spec("vllm") is None:
        parser.error("vLLM is not installed. Install it and qconvert in one environment.")
    options.jobs = options.jobs or (1 if options.model else min(16, os.cpu_count() or 1))
    options.logs = options.logs or Path(tempfile.mkdtemp(prefix="vllm-logs-"))
    options.logs.mkdir(parents=True, exist_ok=True)
    return options, list(dict.fromkeys(each for case in cases for each in (Case(case.family, FLOAT), case)))


def main() -> int:
    options, cases = _parse_options()
    with ThreadPoolExecutor(options.jobs) as pool:
        futures = {case: pool.submit(run_case, case, options) for case in in_running_order(cases)}
    results = {case: futures[case].result() for case in cases}
    print(f"The logs are in {options.logs}.", file=sys.stderr)
    return report(results, options.record)


def report(results: dict[Case, Result], record: Path | None) -> int:
    """Prints the table, writes the record, and returns the exit status."""
    judged = {case: judge(case, results) for case in sorted(results, key=lambda c: (bool(c.damage), c.family))}
    setup = next(({key: r[key] for key in ("vllm", "gpu")} for r in results.values() if "error" not in r), {})
    title = f"Mean |Δ log-probability| of vLLM {setup.get('vllm', '?')} on {setup.get('gpu', '?')}"
    print_table(title, _HEADINGS, (row for _, row in judged.values()))
    passed = [case for case, (has_passed, _) in judged.items() if has_passed]
    failed = [case.id for case in judged if case not in passed]
    print(f"\n{len(passed)} of {len(results)} cases did what they must.")
    for name in filter(KNOWN_FAULTS.__contains__, failed):
        print(f"{name} is a known fault: {KNOWN_FAULTS[name]}.")
    if record:
        names = [case.id for case in passed if case.scheme != FLOAT and not case.damage]
        record.write_text(json.dumps(setup | {"passed": names}, indent=2) + "\n")
    return int(any(name not in KNOWN_FAULTS for name in failed))


if __name__ == "__main__":
    sys.exit(main())
