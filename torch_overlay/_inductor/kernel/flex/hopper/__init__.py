"""FlexAttention's warp-specialized kernels for Hopper, in Triton's Gluon dialect.

A program holds a *tile* of rows of one sequence, and streams the other sequence past it, a
*step* of rows at a time. Its warps have roles, which meet in rings of shared memory.

``call``, ``default``, ``*config`` and ``*lowering`` run on the host and do not import Triton.
The other modules are device code. The templates add only what Inductor generates: the tensors'
addresses and the mods.
"""
