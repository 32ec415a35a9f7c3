"""A solve under `torch.export`."""
