"""LoRA training: data, loss and loop."""
