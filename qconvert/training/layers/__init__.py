"""Linear layers that train in low precision, and the ways into and out of a model that has them."""
