"""Low-bit weights: formats, calibration and kernels."""
