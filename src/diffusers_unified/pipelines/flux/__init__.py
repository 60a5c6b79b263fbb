"""FLUX.1, on diffusers' own pipeline."""
