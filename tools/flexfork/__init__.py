"""Applies flexfork's patch series to PyTorch. This package never imports torch.

The modules here serve every command. Each subpackage serves one kind of user.
"""

import os


# Release 1 had no subpackages, so this keeps `flexfork.wheel` and its like importable.
__path__ += [
    os.path.join(__path__[0], group)
    for group in ("building", "testing", "maintaining", "upstreaming")
]
