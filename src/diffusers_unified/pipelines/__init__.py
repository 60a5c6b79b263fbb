"""The loops that every family shares: prefill, decode, denoise."""
