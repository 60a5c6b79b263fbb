"""What is particular to HunyuanImage-3.0: prompts, size buckets and latents."""
