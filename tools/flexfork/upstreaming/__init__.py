"""For those who send a patch to PyTorch: its mails, its description and their check."""
