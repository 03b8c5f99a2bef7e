"""One module for each command, with the function that the CLI calls. `tune` is in `qconvert.training.tuning`."""
