"""FlexAttention's warp-specialized kernels for Hopper, in Triton's Gluon dialect.

A program holds a *tile* of rows of one sequence, and streams the other sequence past it, a
*step* of rows at a time. Its warps have roles, each a function. Roles meet in rings: slots of
shared memory, each with a ``full`` and a ``free`` barrier, round which a role moves a cursor.

The loading warp draws tile after tile from a counter in global memory, walks the mask's lists,
and announces each step to the other roles. Only partial blocks evaluate ``mask_mod``. Heads
advance in small groups, so that the tiles that run at one time share their rows in the cache.
Matmuls take only powers of two, so a head of 96 is split as 64 + 32, and TMA fills a head of
72 with zeros up to 80.

A tile of the forward is 128 queries, or 64 under blocks of 64. If the tiles would not fill the
GPU, each is split over the keys, and a second kernel merges the parts::

    load (1 warp) -> rings q, k, v -+-> attend (4 warps, queries 0-63)   -> out, logsumexp
                                    +-> attend (4 warps, queries 64-127) -> out, logsumexp

    tensor cores | first: Q K[i], P[i-1] V | second: Q K[i], P[i-1] V | first: Q K[i+1], ...
    other units  | second: softmax[i-1]    | first: softmax[i]        | second: softmax[i]

A tile of the backward is 128 keys. For wide heads and blocks of 64 it is 64 keys, and one
warpgroup finds dK while the other finds dV and dQ. A small kernel before it finds delta, and
one after it rounds the sum of dQ::

    load -> rings keys, -+-> differentiate (keys 0-63)   -> ring dq -> add_shares -+-> dQ
     |      queries      |          ^ v  ds, a step later                          |
     |                   +-> differentiate (keys 64-127) -> ring dq -> add_shares -+
     +----> ring targets -> clear_rows: zeroes rows on first use, and tells add_shares

``call``, ``default``, ``*config`` and ``*lowering`` run on the host and do not import Triton.
The configs derive every shape, stage and register budget from the call. The other modules are
device code, with all inline assembly in ``ptx``. The templates add only what Inductor
generates: the tensors' addresses and the mods.

Without a GPU, the tests compile for sm_90 and check shared memory, spills, and that the
assembler has not serialized the matmuls. They also run the kernels in an emulator, in which a
missing wait gives NaN and a deadlock raises. On a GPU a wrong barrier hangs, so try a changed
kernel under ``timeout``.
"""
