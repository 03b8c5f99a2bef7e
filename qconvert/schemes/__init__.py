"""Number formats as data: grids, schemes, their names and their error limits. Free of torch."""
