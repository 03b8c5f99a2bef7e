"""The code that runs in a runtime's own environment. It cannot import qconvert or pytest."""
