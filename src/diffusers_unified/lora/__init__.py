"""LoRA adapters, through peft."""
