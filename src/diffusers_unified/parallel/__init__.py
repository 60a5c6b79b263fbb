"""One model on several devices, over torch.distributed."""
