"""Times stock beside patched torch on this machine."""
