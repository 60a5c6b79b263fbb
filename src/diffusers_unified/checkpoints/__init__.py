"""Find, verify, read and write folders of safetensors."""
