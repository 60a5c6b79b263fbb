"""The HunyuanImage-3.0 transformer and its VAE."""
