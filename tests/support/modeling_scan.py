"""Finds where transformers' modeling code reads the `.weight` of a linear layer, without importing that code.

It follows attribute names within one file, so it misses a layer that is first assigned to a local variable.
"""

import ast
import re
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_ASSIGNMENT = re.compile(r"self\.(\w+)(?:: [\w.]+)? = \(?\s*(?:torch\.)?([\w.]+)\(")
_LINEAR = ("nn.Linear", "Conv1D")


@dataclass
class Reads:
    in_inference: set[str] = field(default_factory=set)
    """Layers that are read in eval mode, as `parent.layer` if the file shows the parent's attribute name."""
    in_initialization: set[str] = field(default_factory=set)
    """Layers that `_init_weights` reads by name."""
    every_linear: bool = False
    """Whether `_init_weights` reads the weight of any module that is an nn.Linear."""


def _weight_reads(node, conditions=()):
    """Yields the owner of each `.weight`, with the conditions that hold where it is read."""
    if isinstance(node, ast.If | ast.IfExp):
        inside = (*conditions, ast.unparse(node.test))
        yield from _weight_reads(node.test, inside)
        for branch, known in ((node.body, inside), (node.orelse, conditions)):
            for child in branch if isinstance(branch, list) else [branch]:
                yield from _weight_reads(child, known)
        return
    if isinstance(node, ast.Attribute) and node.attr == "weight":
        yield node.value, " and ".join(conditions)
    for child in ast.iter_child_nodes(node):
        yield from _weight_reads(child, conditions)


def _reads_through_helpers(function):
    """The first argument of each call to a nested function that reads a `.weight`, as in ModernBERT."""
    nested = [node for node in ast.walk(function) if isinstance(node, ast.FunctionDef) and node is not function]
    helpers = {node.name for node in nested if any(_weight_reads(node))}
    calls = [node for node in ast.walk(function) if isinstance(node, ast.Call) and node.args]
    return [(call.args[0], "") for call in calls if getattr(call.func, "id", None) in helpers]


def _scan(source):
    classes = {match[1]: match[0] for match in re.finditer(r"^class (\w+).*\n(?:(?![\w@]).*\n)*", source, re.M)}
    members = {name: _ASSIGNMENT.findall(text) for name, text in classes.items()}
    everywhere = [pair for pairs in members.values() for pair in pairs]
    reads = Reads()
    for name, text in classes.items():
        for method in re.split(r"\n(?=    def )", text)[1:]:
            if not re.search(r"(?<!self)\.weight\b", method) or method.startswith("    def __init__"):
                continue
            body = re.split(r"\n    (?=[^\s)])", method)[0]  # up to the next decorator or class attribute
            function = ast.parse("class Owner:\n" + body).body[0].body[0]
            initializes = re.search(r"init_\w*weights", function.name)
            for owner, conditions in [*_weight_reads(function), *_reads_through_helpers(function)]:
                if re.search(r"(has|get)attr\([\w.]+, 'weight'", conditions):
                    continue
                if not isinstance(owner, ast.Attribute):
                    reads.every_linear |= bool(initializes and re.search(r"nn\.Linear\b", conditions))
                    continue
                own = ast.unparse(owner.value) == "self"
                if not any((owner.attr, kind) in (members[name] if own else everywhere) for kind in _LINEAR):
                    continue
                if initializes:
                    reads.in_initialization.add(owner.attr)
                elif not re.search(r"(?<!not )self\.training", conditions):
                    parents = (
                        [a for a, kind in everywhere if kind == name] if own else [getattr(owner.value, "attr", "")]
                    )
                    reads.in_inference |= {f"{parent}.{owner.attr}".lstrip(".") for parent in parents or [""]}
    return reads


@cache
def weight_reads():
    """The reads of each folder in transformers/models."""
    models = Path(find_spec("transformers").origin).parent / "models"
    paths = sorted(models.glob("*/modeling_*.py"))
    return {path.stem.removeprefix("modeling_"): _scan(path.read_text()) for path in paths}
