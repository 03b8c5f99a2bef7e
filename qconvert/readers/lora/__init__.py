"""Opening a peft LoRA adapter and its base model as one source."""
