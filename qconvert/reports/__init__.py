"""The reports that commands return, and their HTML pages. Does not import torch."""
