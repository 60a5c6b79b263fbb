"""The one way from a checkpoint to a model with weights."""
