"""The commands over a diffusers pipeline: each runs the command for one model on component after component."""
