"""A chat model with every layer split over the ranks: aiocoll run -n 2 examples/tensor_parallel.py "Hello!"

As in Megatron-LM, a rank has some of the attention heads and some of the MLP's neurons, and an allreduce
after each adds up the ranks' parts: 60 small allreduces a token, each of which all ranks wait for.
The model is SmolLM2 (a download of 270 MB). This needs `pip install '.[examples,torch]'`.
"""

import json
from collections.abc import AsyncIterator
from pathlib import Path

import click
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import CompiledTokenizer, Tokenizer
from torch import Tensor
from torch.nn.functional import rms_norm, silu

import aiocoll

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)


def load_tokenizer() -> CompiledTokenizer:
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()


def share(count: int, rank: int, size: int, width: int = 1) -> slice:
    """The rows that fall to `rank`, of `count` blocks of `width` rows."""
    return slice(count * rank // size * width, count * (rank + 1) // size * width)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding: each number of a head's first half turns with one of its second."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Layer:
    """One rank's part of a layer. `attend` and `mlp` each write this rank's term of a sum to `out`."""

    def __init__(self, file: safe_open, index: int, config: dict, rank: int, size: int) -> None:
        def read(name: str, *part: slice) -> Tensor:
            return file.get_slice(f"model.layers.{index}.{name}.weight")[part or ...].float()

        # A key-value head stays with the query heads that use it. This model has three, so two ranks get
        # unequal shares, and of four ranks one gets none: its matrices are empty, and its term is zero.
        heads, pairs = config["num_attention_heads"], config["num_key_value_heads"]
        self.group, self.head_width = heads // pairs, config["hidden_size"] // heads
        keys = share(pairs, rank, size, self.head_width)
        queries = share(pairs, rank, size, self.group * self.head_width)
        neurons = share(config["intermediate_size"], rank, size)
        self.pairs, self.epsilon = (keys.stop - keys.start) // self.head_width, config["rms_norm_eps"]

        # Matrices are cut by outputs on the way in and by inputs on the way out: nothing is sent in between.
        self.attention_norm, self.mlp_norm = read("input_layernorm"), read("post_attention_layernorm")
        self.query = read("self_attn.q_proj", queries)
        self.key, self.value = read("self_attn.k_proj", keys), read("self_attn.v_proj", keys)
        self.output = read("self_attn.o_proj", slice(None), queries)
        self.gate, self.up = read("mlp.gate_proj", neurons), read("mlp.up_proj", neurons)
        self.down = read("mlp.down_proj", slice(None), neurons)

    def attend(self, x: Tensor, cache: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, out: Tensor) -> None:
        """`cache` has the keys and values of the tokens so far, and ends with room for those of `x`."""
        x = rms_norm(x, x.shape[1:], self.attention_norm, self.epsilon)
        new, (keys, values) = len(x), cache
        keys[:, -new:] = rotate(self.by_head(x @ self.key.T), cos, sin)
        values[:, -new:] = self.by_head(x @ self.value.T)
        queries = rotate(self.by_head(x @ self.query.T), cos, sin)
        queries = queries.reshape(self.pairs, self.group * new, self.head_width)
        scores = (queries @ keys.mT).unflatten(1, (self.group, new)) * self.head_width**-0.5 + mask
        attended = (scores.softmax(-1).flatten(1, 2) @ values).unflatten(1, (self.group, new))
        torch.mm(attended.permute(2, 0, 1, 3).flatten(1), self.output.T, out=out)

    def by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.head_width)).transpose(0, 1)

    def mlp(self, x: Tensor, out: Tensor) -> None:
        x = rms_norm(x, x.shape[1:], self.mlp_norm, self.epsilon)
        torch.mm(silu(x @ self.gate.T) * (x @ self.up.T), self.down.T, out=out)


class Shard:
    """One rank's part of the model. It reads no more than that from the file."""

    def __init__(self, rank: int, size: int) -> None:
        self.config = config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
        file = safe_open(hf_hub_download(MODEL, "model.safetensors"), "pt")
        self.layers = [Layer(file, index, config, rank, size) for index in range(config["num_hidden_layers"])]
        self.norm = file.get_tensor("model.norm.weight").float()
        # The embedding is also the output layer. An input needs just one row, which comes from the file.
        self.embedding = file.get_slice("model.embed_tokens.weight")
        self.words = share(config["vocab_size"], rank, size)
        self.output = self.embedding[self.words].float()

    async def generate(self, ctx: aiocoll.Context, tokens: list[int], most: int) -> AsyncIterator[int]:
        """The likeliest token to follow, again and again, until the answer ends. Every rank gets the same."""
        config, pairs, head_width = self.config, self.layers[0].pairs, self.layers[0].head_width
        caches = torch.empty(len(self.layers), 2, pairs, len(tokens) + most, head_width)
        speeds = config["rope_theta"] ** -(torch.arange(0, head_width, 2) / head_width)
        buffer = ctx.empty((len(tokens), config["hidden_size"]), like="torch")  # peers read it in place
        end = 0
        for _ in range(most):  # the whole prompt at first, then one token at a time
            start, end, term = end, end + len(tokens), buffer[: len(tokens)]
            angles = torch.arange(start, end)[:, None] * speeds
            cos, sin = angles.cos(), angles.sin()
            mask = torch.full((len(tokens), end), -torch.inf).triu(start + 1)
            x = torch.stack([self.embedding[token] for token in tokens]).float()
            for layer, cache in zip(self.layers, caches[..., :end, :], strict=True):
                layer.attend(x, cache, cos, sin, mask, out=term)
                x += await ctx.allreduce(term)
                layer.mlp(x, out=term)
                x += await ctx.allreduce(term)

            # Each rank scores its own words and offers the best: two numbers travel, not 49,152.
            last = rms_norm(x[-1], x.shape[1:], self.norm, config["rms_norm_eps"])
            score, word = (self.output @ last).max(0)
            offers = await ctx.allgather(torch.stack([score, word + self.words.start]))
            token = int(offers[offers[:, 0].argmax(), 1])
            if token == config["eos_token_id"]:
                return
            yield token
            tokens = [token]


async def answer(prompt: str, most: int) -> None:
    async with aiocoll.connect() as ctx:
        tokenizer, shard = load_tokenizer(), Shard(ctx.rank, ctx.size)
        asked = tokenizer.encode(CHAT.format(prompt)).ids
        tokens = [token async for token in shard.generate(ctx, asked, most)]
        if ctx.rank == 0:
            print(tokenizer.decode(tokens))


@click.command(help=__doc__)
@click.argument("prompt", default="Why is the sky blue?")
@click.option("--tokens", type=click.IntRange(1), default=100, help="The most that the answer may have.")
def main(prompt: str, tokens: int) -> None:
    aiocoll.run(answer(prompt, tokens))


if __name__ == "__main__":
    main()
