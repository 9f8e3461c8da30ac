"""Applies flexfork's patch series to PyTorch. This package never imports torch."""
