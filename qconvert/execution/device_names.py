"""Parsing `--device`."""

import re

from qconvert.errors import QConvertError


def validate_device_name(name: object) -> str:
    """Validate the syntax of a device name."""
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", text := str(name).lower()):
        raise QConvertError(f"There is no device '{text}'. Choose from: auto, cpu, cuda, cuda:N.")
    return text


def device_names(device: object) -> list[str]:
    """The devices that `--device` lists. Their existence is checked when they are opened."""
    names = [name.strip() for name in str(device).lower().split(",")]
    if not names[1:]:
        return [validate_device_name(names[0])]
    if not all(re.fullmatch(r"cuda:[0-9]{1,3}", name) for name in names):
        raise QConvertError(f"--device '{device}' is not a list of GPUs. Give each one's index: cuda:0,cuda:1.")
    names = [f"cuda:{int(name.removeprefix('cuda:'))}" for name in names]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise QConvertError(f"--device names {twice} twice.")
    return names
