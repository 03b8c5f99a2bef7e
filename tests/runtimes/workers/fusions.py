"""Finds the sets of layers that a runtime's model classes fuse."""

import ast
from collections import defaultdict


def in_classes(classes):
    """[where, fused module, members] for each entry of each class's `packed_modules_mapping`."""
    for model_class in classes:
        mapping = getattr(model_class, "packed_modules_mapping", None)
        for module, members in mapping.items() if isinstance(mapping, dict) else ():
            yield [model_class.__name__, module, _names(members)]


def in_source(folder):
    """The same from the source, which also has the mappings that are built in `__init__` and in `load_weights`."""
    for file in sorted(folder.rglob("*.py")):
        text = file.read_text()
        if "stacked" in text or "_mapping" in text:
            for node in ast.walk(ast.parse(text)):
                for module, members in (*_packed(node), *_stacked(node)):
                    yield [f"{file.relative_to(folder)}:{node.lineno}", module, members]


def _names(members):
    """A few classes list each member with its shard."""
    return [member if isinstance(member, str) else member[0] for member in members]


def _literal(node):
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return None


def _packed(node):
    """`packed_modules_mapping = {module: members}`, and `packed_modules_mapping[module] = members`."""
    if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
        return
    target = node.targets[0] if isinstance(node, ast.Assign) else node.target
    if "packed_modules_mapping" not in ast.unparse(target):
        return
    pairs = [(target.slice, node.value)] if isinstance(target, ast.Subscript) else []
    for mapping in ast.walk(node.value):
        pairs += zip(mapping.keys, mapping.values, strict=True) if isinstance(mapping, ast.Dict) else []
    for key, value in pairs:
        module, members = _literal(key), _literal(value)
        if isinstance(module, str) and isinstance(members, list):
            yield module, _names(members)


def _stacked(node):
    """`[(module, member, shard), ...]`, and `{member: (module, shard), ...}`."""
    rows = []
    if isinstance(node, ast.List):
        rows = list(map(_literal, node.elts))
    elif isinstance(node, ast.Dict):
        pairs = zip(map(_literal, node.keys), map(_literal, node.values), strict=True)
        rows = [(value[0], key, value[1]) for key, value in pairs if isinstance(value, tuple) and len(value) == 2]
    found = defaultdict(list)
    for row in rows:
        match row:
            case (str(module), str(member), int() | tuple() | "q" | "k" | "v" as shard) if type(row) is tuple:
                # A list may give two spellings of one set. A repeated shard starts the second.
                if not found[module] or shard in found[module][-1]:
                    found[module].append({})
                found[module][-1][shard] = member
    for module, spellings in found.items():
        yield from ((module, list(members.values())) for members in spellings)
