"""Parsing `--device`, without importing torch."""

import re

from qconvert.errors import QConvertError


def checked_name(name: object) -> str:
    """The spelling alone."""
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", text := str(name)):
        raise QConvertError(f"There is no device '{text}'. Choose from: auto, cpu, cuda, cuda:N.")
    return text


def device_names(device: object) -> list[str]:
    """What `--device` names. Whether they exist is found out when they are opened."""
    names = [name.strip() for name in str(device).split(",")]
    if not names[1:]:
        return [checked_name(names[0])]
    if not all(re.fullmatch(r"cuda:[0-9]{1,3}", name) for name in names):
        raise QConvertError(f"--device '{device}' is no list of cards. Name each by its number: cuda:0,cuda:1.")
    names = [f"cuda:{int(name.removeprefix('cuda:'))}" for name in names]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise QConvertError(f"--device names {twice} twice.")
    return names
