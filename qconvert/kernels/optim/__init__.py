"""An optimizer's step on one parameter: in torch (`reference`) and as one Triton kernel (`triton_ops`)."""
