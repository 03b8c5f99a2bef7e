"""Running tasks on a Ray cluster. Ray is imported only with `--ray`."""
