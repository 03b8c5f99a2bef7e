"""Finding, opening, describing and publishing checkpoint files. Does not import torch."""
