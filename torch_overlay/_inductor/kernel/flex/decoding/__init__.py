"""FlexAttention's forward for few queries over many keys, in plain Triton.

A *tile* holds some queries for all heads of a group. A *unit* is that tile in one batch and one
key head, and goes through its listed keys in *steps*. The steps of all units are dealt out evenly
to a fixed number of programs, on the device. So a unit may be cut into *pieces*, which a second
kernel merges.
"""
