"""A stand-in for Transformer Engine's state, written and read by torch and pickle alone."""

import io
import pickle

import torch

TENSORS = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")
ENCODINGS = ("list", "dict", "blob", "BytesIO")


def state(seed):
    """The last forward column is unused, as an output's often is."""
    generator, entries = torch.Generator().manual_seed(seed), {}
    for direction, columns in (("fwd", 3), ("bwd", 2)):
        history = entries[f"amax_history_{direction}"] = torch.rand(4, columns, generator=generator)
        history[:, 2:] = 0
        entries[f"scale_{direction}"] = torch.where(history.any(0), 448 / history.amax(0), 1.0)
        entries[f"scale_inv_{direction}"] = 1 / entries[f"scale_{direction}"]
    return entries | {"extra_fp8_variables": {"num_gemms": 1}}


def joined(states):
    stacks = {key: torch.stack([each[key] for each in states]) for key in TENSORS}
    return {key: stack.amin(0) if "scale" in key else stack.amax(0) for key, stack in stacks.items()}


def encode(entries, encoding):
    if encoding == "list":
        return [*(entries[key] for key in TENSORS), {}, True, 0, 0, 1, 1]
    if encoding == "blob":
        return torch.frombuffer(bytearray(pickle.dumps(entries)), dtype=torch.uint8)
    if encoding == "BytesIO":
        torch.save(entries, buffer := io.BytesIO())
        return buffer
    return entries


def decode(value):
    if isinstance(value, list):
        return dict(zip(TENSORS, value, strict=False))
    if isinstance(value, io.BytesIO):
        return torch.load(io.BytesIO(value.getvalue()), weights_only=False)
    return pickle.loads(value.numpy().tobytes()) if torch.is_tensor(value) else value


def raw(value):
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    return value.numpy().tobytes() if torch.is_tensor(value) else repr(value)


def assert_equal(found, expected):
    for key in TENSORS:
        assert torch.equal(found[key], expected[key]), key
    for key in found.keys() & {"scale_inv_fwd", "scale_inv_bwd"}:
        assert torch.equal(found[key], 1 / found[key.replace("_inv", "")])
