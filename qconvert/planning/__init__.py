"""From headers and a recipe to a plan: what becomes of each tensor, and where it goes. Free of torch."""
