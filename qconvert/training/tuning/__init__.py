"""`tune`: distilling the original's predictions into a converted model."""
