"""The `torch.distributed` backend. Importing this package alone does not import torch."""
