"""Getting a converted checkpoint into a model: any torch module, and those of transformers and diffusers."""
