"""qconvert's table of fused sets covers every set in the runtimes' model classes."""

import pytest

from qconvert.models.fused import fused_sets
from tests.runtimes.cases import RUNTIMES

NOT_LAYERS = {"_input_mix_padding", "q_input_norm", "k_input_norm", "v_input_norm", "weight_1"}
"""Padding that is in no checkpoint, norms, and a second router: none is ever quantized."""


def leaf(name):
    return name.strip(".").removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]


def uncovered(sets):
    for where, module, members in sets:
        leaves = dict.fromkeys(leaf(member) for member in members if leaf(member) not in NOT_LAYERS)
        names = [f"block.{member}.weight" for member in leaves]
        if names[1:] and not any(
            set(ours.members) == set(names) and f"block.{leaf(module)}" in (ours.module, *ours.aliases)
            for ours in fused_sets(names)
        ):
            yield f"{where}: {module} = {members}"


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in RUNTIMES])
def test_every_fused_set_is_in_the_table(runtime, name):
    found = runtime(name).call("fused")
    # The sets of a class that cannot be imported are still found in its source.
    assert len(found["not_imported"]) < found["classes"] / 10, found["not_imported"]
    assert any(module == "in_proj_qkvz" for _, module, _ in found["sets"])
    assert not (missing := list(uncovered(found["sets"]))), "\n".join(missing)


@pytest.mark.parametrize(
    ("module", "members"),
    [("xy_proj", ["x_proj", "y_proj"]), ("qkv_proj", ["q_proj", "k_proj", "x_proj"]), ("new_name", ["w1", "w3"])],
)
def test_a_new_set_member_or_name_is_noticed(module, members):
    assert list(uncovered([["NewModel", module, members]]))
