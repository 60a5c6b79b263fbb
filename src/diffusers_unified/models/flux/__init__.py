"""What we add to diffusers' FluxTransformer2DModel."""
