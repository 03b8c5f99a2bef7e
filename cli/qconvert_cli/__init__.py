"""The `qconvert` command: Typer commands and Rich output. It holds no numerics."""
