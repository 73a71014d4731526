"""GPT-2's forward pass in NumPy, and one step of fine-tuning, for weight_sync.py."""

import itertools

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL = "distilbert/distilgpt2"
HEAD_WIDTH = 64


def load_weights():
    saved = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return {name.removeprefix("transformer."): array for name, array in saved.items()}


def load_tokenizer():
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()


def softmax(scores):
    odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def predict(weights, tokens):
    """The probability of each token to follow `tokens`."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def normalise(name, x):
        x = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    tokens = tokens[-len(weights["wpe.weight"]) :]
    length = len(tokens)
    future = np.triu(np.full((length, length), -np.inf, np.float32), 1)
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][:length]
    blocks = (f"h.{index}" for index in itertools.count())
    for block in itertools.takewhile(lambda block: f"{block}.ln_1.weight" in weights, blocks):
        heads = linear(f"{block}.attn.c_attn", normalise(f"{block}.ln_1", x))
        query, key, value = heads.reshape(length, 3, -1, HEAD_WIDTH).transpose(1, 2, 0, 3)
        attended = softmax(query @ key.mT / HEAD_WIDTH**0.5 + future) @ value
        x = x + linear(f"{block}.attn.c_proj", attended.transpose(1, 0, 2).reshape(length, -1))
        hidden = linear(f"{block}.mlp.c_fc", normalise(f"{block}.ln_2", x))
        gelu = hidden / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * hidden * (1 + 0.044715 * hidden * hidden)))
        x = x + linear(f"{block}.mlp.c_proj", gelu)
    return softmax(weights["wte.weight"] @ normalise("ln_f", x[-1]))


def teach(weights, tokens, wanted, learning_rate=0.4):
    """One step of gradient descent on the last bias, towards following `tokens` with `wanted`."""
    error = predict(weights, tokens)
    error[wanted] -= 1
    weights["ln_f.bias"] = weights["ln_f.bias"] - learning_rate * (error @ weights["wte.weight"])
