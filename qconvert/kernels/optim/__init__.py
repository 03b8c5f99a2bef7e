"""The optimizer step for one parameter, in torch (`reference`) and as one fused Triton kernel (`triton_ops`)."""
