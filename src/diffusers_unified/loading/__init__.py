"""The one way from a checkpoint to a model with weights: a `ModelSource`, `LoadOptions` and `load`."""
