"""GPU kernels. Each package has a torch `reference`, which is also the CPU path, and the same operations in Triton."""
