"""Mixed precision: choosing each tensor's scheme to meet a limit on the size, or on the KL divergence."""
