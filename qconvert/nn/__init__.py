"""Modules that compute with weights as they are stored, and the operators under them."""
