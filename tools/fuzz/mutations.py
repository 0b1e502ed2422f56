"""Random changes to bytes and to trees, whatever their format."""

import math
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from unickpt.core.geometry import row_major
from unickpt.core.objects import Global, Inert, Size, StoredTensor, walk

_NUMBERS = [0, 1, -1, 2, 3, 7, 255, 65_536, 2**31, 2**39, 2**61, 2**64, -(2**63), 10**400]
_ATOMS = [*_NUMBERS, None, True, 0.5, math.nan, math.inf, "", "..", "/", "a/b", "\0", "\x1b[2J", "\ud800", "(", "fp32"]
WORDS = [b"\xff" * 4, b"\xff" * 8, b"\0" * 4, b"\xff\xff\xff\x7f", *(bytes([code]) for code in b"()]}0N2RbQtuesa.")]


def mutate_bytes(rng: Random, data: bytes, words: list[bytes] = WORDS) -> bytes:
    out = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        # Headers and directories lie at the ends.
        at = rng.choice([rng.randint(0, len(out)), rng.randint(0, 200), max(len(out) - rng.randint(0, 600), 0)])
        other, word = rng.randint(0, len(out)), rng.choice(words)
        length, new = rng.choice(
            [
                (1, bytes([byte ^ 1 << rng.randrange(8) for byte in out[at : at + 1]])),
                (1, rng.randbytes(1)),
                (len(word), word),
                (0, word),
                (rng.choice([1, 4, 30, len(out)]), b""),
                (0, bytes(out[other : other + rng.randint(1, 40)])),
            ]
        )
        out[at : at + length] = new
    return bytes(out)


def _other_value(rng: Random, old: Any, nodes: list[Any], is_json: bool) -> Any:
    if rng.random() < 0.6:  # the same type gets further into a reader
        if type(old) is int:
            return rng.choice([old + 1, old - 1, old * 2, -old, rng.choice(_NUMBERS), rng.choice(_NUMBERS)])
        if isinstance(old, (list, tuple)) and old:
            items = rng.choice([old[1:], old[::-1], [*old, old[0]], [rng.choice(_NUMBERS), *old[1:]], old[:0]])
            return type(old)(items)
        if isinstance(old, StoredTensor):
            shape = rng.choice([(), (0,), (1,), old.shape[1:], old.shape[::-1], (math.prod(old.shape) // 2,)])
            return replace(old, shape=shape, strides=row_major(shape), dtype=rng.choice([old.dtype, "uint8"]))
    values = [[], {}, [None], [[]], {"a": 1}]
    if not is_json:
        values += [b"x", (), {1: 2}, Size((2**40,)), Global("a", "B"), Inert(Global("a", "B")), rng.choice(nodes)]
        values += [StoredTensor.of(np.ones(shape, dtype)) for shape in ((), (3,)) for dtype in ("float32", "int64")]
    return rng.choice(rng.choice([_ATOMS, values]))


def mutate_tree(rng: Random, root: Any, is_json: bool = False) -> None:
    """Replace, rename or drop one entry. Going down at random favours the few shallow ones, which steer a reader."""
    nodes = [node for node, _ in walk(root)]
    holders = [node for node in nodes if isinstance(node, (dict, list)) and node]
    if not holders:
        return
    holder = rng.choice([holders[0], holders[0], rng.choice(holders)])
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        inner = holder[key].state if isinstance(holder[key], Inert) else holder[key]
        if not (isinstance(inner, (dict, list)) and inner and rng.random() < 0.7):
            break
        holder = inner
    action = rng.random()
    if action < 0.15:
        del holder[key]
    elif action < 0.25 and isinstance(holder, dict):
        holder[rng.choice([atom for atom in _ATOMS if isinstance(atom, str) or not is_json])] = holder.pop(key)
    else:
        holder[key] = _other_value(rng, holder[key], nodes, is_json)


def mutate_object(rng: Random, root: Any) -> None:
    """Objects keep what steers a reader in their state and arguments, and under keys."""
    node = rng.choice([node for node, _ in walk(root) if isinstance(node, (Inert, dict))])
    parts = [node.args, node.state] if isinstance(node, Inert) else [node]
    mutate_tree(rng, parts if isinstance(node, Inert) else node)
    if isinstance(node, Inert) and len(parts) == 2 and isinstance(parts[0], tuple):
        node.args, node.state = parts
