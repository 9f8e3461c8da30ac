"""For users: a patched wheel or source tree, and what an installed torch has."""
