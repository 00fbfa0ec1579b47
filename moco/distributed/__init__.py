"""Every call to torch.distributed."""
