"""Packs text files into rows of bytes, and masks each file off from the others."""

import random
import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask


END = 0  # The byte that follows each document.


def read_documents(folder: Path | None = None) -> list[bytes]:
    """The text files below ``folder``; by default the standard library's sources."""
    root = folder or Path(sysconfig.get_path("stdlib"))
    if folder is None:
        modules = [*root.glob("*.py"), *root.glob("*/*.py")]
        paths = [path for path in modules if not path.parent.name.endswith("-packages")]
    else:
        paths = [path for path in root.rglob("*") if path.is_file()]
    contents = (path.read_bytes() for path in sorted(paths))
    return [text for text in contents if text and END not in text]


class Corpus:
    def __init__(self, documents: list[bytes], length: int) -> None:
        shuffled = random.Random(0).sample(documents, len(documents))
        text = bytearray().join(document + bytes([END]) for document in shuffled)
        if len(text) <= length:
            raise ValueError(
                f"A row needs {length + 1} bytes, but the text files hold {len(text)}. "
                "Pass more text, or a smaller length."
            )
        self.text, self.length = torch.frombuffer(text, dtype=torch.uint8), length

    def batch(self, step: int, rows: int) -> tuple[Tensor, Tensor]:
        """Tokens and labels. They depend on the step alone, so a run can resume."""
        starts = random.Random(step).choices(
            range(len(self.text) - self.length), k=rows
        )
        windows = torch.stack([self.text[i : i + self.length + 1] for i in starts])
        return windows[:, :-1].long(), windows[:, 1:].long()


def document_mask(
    tokens: Tensor, create: Callable[..., BlockMask] = create_block_mask
) -> BlockMask:
    documents = (tokens == END).cumsum(1, dtype=torch.int32)

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (i >= j) & (documents[b, i] == documents[b, j])

    rows, length = tokens.shape
    return create(mask_mod, rows, None, length, length, tokens.device)
