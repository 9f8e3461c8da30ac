"""Random mask_mods for property tests."""

import os
import random
import re
from collections.abc import Callable, Sequence

import torch
from torch.nn.attention.flex_attention import create_mask


DRAWS = int(os.environ.get("PYTORCH_TEST_MASK_DRAWS", "400"))


class Expressions:
    """Draws the source of a mask_mod, and the tensors that it captures."""

    INTEGER = """
        (I + I); (I - I); (I * I); (I + K); (K - I); (I * K); (-I); I.abs(); (I ** 2)
        (lambda x: x * x)(I); I.square(); (I // D); (I % D); torch.fmod(I, D)
        torch.div(I, D, rounding_mode='trunc'); torch.div(I, D, rounding_mode='floor')
        (I // (I.long() % 5 + 1)); (I // ((i - j) | 1)); (50 // (2 * (i - j) + 1)); (I % (I.long() % 9 + 1)); (K // (I.long() % 5 - 6))
        (K % (I.long() % 5 + 1)); (I >> 2); torch.minimum(I, I); torch.max(I, I)
        I.clamp(min=5); I.clamp(2, 40); I.clamp(None, 30); torch.clamp(I, I, I)
        torch.where(P, I, I); torch.where(P, K, I); I.where(P, I); torch.where(P, 3, -4)
        I.int(); I.long(); I.to(torch.int8); I.to(torch.uint8); P.int(); (P + I); (I + C)
        (I * C); (C - I); torch.where(P, I, C); torch.maximum(I, C); I.clone().add_(K)
        F.nan_to_num(0, 0, 0).clamp(-99, 99).long(); (I / 4).clamp(0, 99).int()
        T[I.long() % 199 - 99]; T[I.long().clamp(-200, 199)]; T[(I.long() // 3) % 200]
        grid[I.long() % 7, I.long().clamp(-9, 8)]; grid[h][I.long().clamp(0, 8)]
        aten.sub.Tensor(I, I); aten.index.Tensor(T, [I.long().clamp(0, 199)])
        (I ^ I); (I & 12); (~I); (I << 3); (I ** 3); I.sign(); torch.add(I, I, alpha=2)
        (I > edges).sum(); torch.stack([I.long(), I.long()]).max(0).values
        (points[i] - points[j]).abs().amax(); I.masked_fill(P, 7)
    """
    FLOAT = """
        (F + F); (F - F); (F * F); (F * 0.3); (I * 0.5); (I / D); (F / F); (F / 3); (-F)
        F.abs(); (F ** 2); F.floor(); F.ceil(); F.round(); F.trunc(); I.float(); F.double()
        F.float(); (F + I); (F * 1e36); torch.minimum(F, F); F.clamp(-2.5, 7.0); (F * tenth)
        torch.where(P, F, F); torch.where(P, F, float('nan')); reals[I.long() % 200]
        holes[I.long().clamp(0, 199)]; (F // 2); (F % 3); (F.half() * 0.3).float(); (2 / F)
    """
    PREDICATE = """
        (I < I); (I <= I); (I > I); (I >= I); (I == I); (I != I); (I < K); (I >= K); (I == K)
        (I != K); (I < C); (C <= I); (I == C); (I > 2.5); (F < F); (F >= F); (F == F); (F != F)
        (F > 1.5); (F <= tenth); (F < I); (P & P); (P | P); (P ^ P); (~P); (P == P); (P > P)
        (P * P); (P + P); (P & True); (False | P); torch.logical_and(I, P); I.bool(); F.bool()
        torch.logical_or(P, F); torch.logical_xor(I, I); torch.logical_not(I)
        torch.where(P, P, P); (P & b.new_ones((), dtype=torch.bool)); (i - j > K).bitwise_or_(T[i] == T[j])
        flags[I.long().clamp(-200, 199)]; aten.le.Scalar(I, K); F.isnan(); (I == edges).any()
    """
    LEAVES = {
        "I": "i; j; (i // 7); (j % 13); (i - j); (i - j); (j - i); (i + j); b; h; T[i]; T[j]; (T[i] - T[j]); "
        "rows[b, i]; rows[b][j]; rows[-1, j]; rows[:, i][b]; T[-1 - j]; points[i][1]",
        "F": "reals[i]; reals[j]; holes[i]; holes[j]; (reals[i] - reals[j]); ((i - j) / 8)",
        "P": "(i >= j); (i - j < 20); flags[i]; flags[j]; (T[i] == T[j]); (h == 0)",
        "T": "ids; ids; shuffled; huge; narrow; octets",
        "K": "0; 1; -1; 2; 5; -7; 30; 100; -100",
        "D": "1; 2; 3; 16; 50; -1; -4; -33",
        "C": "three; large; small",
    }

    def __init__(self, device: str) -> None:
        generator = torch.Generator().manual_seed(0)
        steps = lambda *shape: (torch.rand(shape, generator=generator) < 0.05).cumsum(
            -1
        )
        ids = steps(200)
        reals = torch.randn(200, generator=generator).cumsum(0)
        holes = reals.clone()
        holes[[17, 60, 61]] = torch.tensor([torch.nan, torch.inf, -torch.inf])
        tensors = {
            "ids": ids.int(),
            "shuffled": torch.randperm(40, generator=generator)[ids] - 9,
            "huge": (ids % 5 - 2) * (2**62 - 1),
            "narrow": (ids * 23).to(torch.int8),
            "octets": (ids * 37).to(torch.uint8),
            "rows": steps(3, 200),
            "grid": steps(7, 9) + torch.arange(7)[:, None],
            "points": steps(2, 200).T,
            "flags": ids % 3 == 0,
            "reals": reals,
            "holes": holes,
            "edges": torch.tensor([-20, 0, 3, 50]),
            "three": torch.tensor(3, dtype=torch.int32),
            "large": torch.tensor(2**32 + 5),
            "small": torch.tensor(-2, dtype=torch.int8),
            "tenth": torch.tensor(0.1, dtype=torch.float64),
        }
        self.scope = {name: tensor.to(device) for name, tensor in tensors.items()}
        self.scope |= {"torch": torch, "aten": torch.ops.aten}
        split = lambda text: [
            x.strip() for x in text.replace("\n", ";").split(";") if x.strip()
        ]
        self.leaves = {kind: split(text) for kind, text in self.LEAVES.items()}
        self.rules = dict(
            zip("IFP", map(split, (self.INTEGER, self.FLOAT, self.PREDICATE)))
        )

    def draw(self, rng: random.Random, kind: str, depth: int) -> str:
        is_leaf = depth <= 0 or kind not in self.rules
        templates = (self.leaves if is_leaf else self.rules)[kind]
        return self.expand(rng, rng.choice(templates), depth)

    def expand(self, rng: random.Random, template: str, depth: int) -> str:
        return re.sub(
            r"\b[IFPKDC]\b|(?<!\.)\bT\b",
            lambda match: self.draw(rng, match[0], depth - rng.choice((1, 1, 2))),
            template,
        )

    def function(self, source: str) -> Callable[..., torch.Tensor]:
        return eval(f"lambda b, h, i, j: {source}", self.scope)

    def mask(self, rng: random.Random, sizes: Sequence[int], device: str) -> str:
        """A number is compared with one of its own values, so that its bounds matter."""
        kind = rng.choice("IIFP")
        source = self.draw(rng, kind, rng.randint(1, 3))
        if kind == "P":
            return source
        values = create_mask(self.function(source), *sizes, device).flatten()
        value = values[rng.randrange(len(values))].nan_to_num().item()
        return f"{source} {rng.choice(['<', '<=', '>', '>=', '==', '!='])} {value}"
