"""The commands for a diffusers pipeline. Each runs the single-model command on one component at a time."""
