"""Records what a mask_mod computes, and bounds it over ranges of indices."""
