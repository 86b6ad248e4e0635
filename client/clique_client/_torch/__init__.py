"""The torch.distributed backend. `group.py` is the way in."""
