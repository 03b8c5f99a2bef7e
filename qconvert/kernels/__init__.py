"""GPU kernels. Each subpackage has a torch `reference` implementation, also used on CPUs, and a Triton one."""
