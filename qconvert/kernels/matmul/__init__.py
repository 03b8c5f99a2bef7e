"""The kernels that multiply by a weight as it is stored. `reference` has their torch twins."""
