"""Regions that torch.compile has made."""
