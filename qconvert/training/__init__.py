"""Training in low precision. The converter never imports this package."""
