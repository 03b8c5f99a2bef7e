"""Linear layers that train in low precision, with functions to swap them into a model and to export the result."""
