"""GPT-2 for weight_sync.py: one forward pass for torch and NumPy, and its tensor-parallel layout."""

import itertools

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer

from aiocoll import Shard

MODEL = "distilbert/distilgpt2"
HEAD_WIDTH = 64
# The axis along which servers cut a weight, and how many matrices lie side by side on it.
CUTS = {"c_attn.weight": (1, 3), "c_attn.bias": (0, 3), "c_fc.weight": (1, 1), "c_fc.bias": (0, 1)}
CUTS |= {"c_proj.weight": (0, 1)}


def open_weights(framework):
    file = safe_open(hf_hub_download(MODEL, "model.safetensors"), framework)
    return file, [name for name in file.keys() if not name.endswith(".attn.bias")]  # noqa: SIM118


def load_tokenizer():
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()


def allocate(rank, size):
    """One server rank's arrays, and where their boxes lie in the trainer's."""
    (file, names), arrays, boxes = open_weights("np"), {}, {}
    for name in names:
        shape = file.get_slice(name).get_shape()
        axis, fused = CUTS.get(".".join(name.split(".")[-2:]), (None, 1))
        if axis is None:
            arrays[name] = boxes[name] = np.zeros(shape, ml_dtypes.bfloat16)
            continue
        unit = np.eye(len(shape), dtype=int)[axis] * (shape[axis] // (fused * size))
        arrays[name] = np.zeros(shape - unit * fused * (size - 1), ml_dtypes.bfloat16)
        boxes[name] = [
            Shard(part, offset=unit * (index * size + rank), global_shape=shape)
            for index, part in enumerate(np.split(arrays[name], fused, axis))
        ]
    return arrays, boxes


def predict(xp, weights, tokens, add_up=lambda term: term):
    """The probability of each token to follow `tokens`. `xp` is NumPy or torch; `add_up` sums over ranks."""

    def get(name, rows=...):
        weight = weights[f"transformer.{name}"][rows]
        return weight.astype(np.float32) if xp is np else weight

    def linear(name, x, add_up=lambda term: term):
        return add_up(x @ get(f"{name}.weight")) + get(f"{name}.bias")

    def normalise(name, x):
        x = x - x.mean(axis=-1, keepdims=True)
        x = x / xp.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5)
        return x * get(f"{name}.weight") + get(f"{name}.bias")

    def softmax(scores):
        odds = xp.exp(scores - xp.amax(scores, axis=-1, keepdims=True))
        return odds / odds.sum(axis=-1, keepdims=True)

    length = len(tokens)
    future = xp.triu(xp.full((length, length), -xp.inf, dtype=xp.float32), 1)
    x = get("wte.weight", tokens) + get("wpe.weight", slice(length))
    blocks = (f"h.{index}" for index in itertools.count())
    for block in itertools.takewhile(lambda block: f"transformer.{block}.ln_1.weight" in weights, blocks):
        heads = linear(f"{block}.attn.c_attn", normalise(f"{block}.ln_1", x))
        query, key, value = xp.moveaxis(heads.reshape(length, 3, -1, HEAD_WIDTH), 0, 2)
        attended = softmax(query @ key.mT / HEAD_WIDTH**0.5 + future) @ value
        x = x + linear(f"{block}.attn.c_proj", attended.swapaxes(0, 1).reshape(length, -1), add_up)
        hidden = linear(f"{block}.mlp.c_fc", normalise(f"{block}.ln_2", x))
        gelu = hidden / 2 * (1 + xp.tanh((2 / xp.pi) ** 0.5 * hidden * (1 + 0.044715 * hidden * hidden)))
        x = x + linear(f"{block}.mlp.c_proj", gelu, add_up)
    last = normalise("ln_f", x[-1])
    if xp is np:  # in blocks, so that no float32 copy of the whole embedding is made
        blocks = np.array_split(weights["transformer.wte.weight"], 128)
        return softmax(np.concatenate([block.astype(np.float32) @ last for block in blocks]))
    return softmax(get("wte.weight") @ last)


def trainable():
    """The model as a torch module, and the names of its parameters."""
    import torch

    file, names = open_weights("pt")

    class Model(torch.nn.ParameterList):
        __call__ = torch.nn.Module.__call__

        def forward(self, tokens):
            return predict(torch, dict(zip(names, self, strict=True)), tokens)

    return Model([file.get_tensor(name) for name in names]), names
