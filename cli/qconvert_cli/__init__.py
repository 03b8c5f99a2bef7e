"""The `qconvert` command line, built on Typer and Rich. All computation is in the `qconvert` package."""
