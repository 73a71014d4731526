"""Tensor-parallel generation with a real model, which is downloaded from Hugging Face.

The expected answers are those of transformers 5.27.1, recorded: it needs tokenizers < 1, and so cannot be
installed beside the examples. To print them anew, in a virtualenv with transformers, torch and pytest:

    PYTHONPATH=tests python tests/test_tensor_parallel.py
"""

import runpy
import subprocess
import sys

import pytest

from support.commands import ROOT, aiocoll_command

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

EXAMPLE = ROOT / "examples/tensor_parallel.py"
MOST = 24
# The first is cut off, and the second ends by itself. At each step the best token leads by over 0.06,
# far more than the order of a sum can change.
SKY, FRANCE = "Why is the sky blue?", "What is the capital of France?"
SKY_TEXT = (
    "The sky is blue because of a process called Rayleigh scattering. "
    "This is the scattering of light by tiny particles in the"
)
TOKENS = {
    SKY: "504 6376 314 4461 975 282 253 980 1217 13739 43464 24484 30 "
    "669 314 260 24484 282 1420 411 5383 5469 281 260",
    FRANCE: "504 3575 282 4649 314 7042 30",
}


@pytest.fixture(autouse=True)
def _needs_the_extras():
    for module in "torch", "huggingface_hub", "safetensors", "tokenizers":
        pytest.importorskip(module)


def test_two_ranks_with_unequal_shares_answer_as_transformers_does():
    done = aiocoll_command("run", "-n", 2, "--no-prefix", EXAMPLE, SKY, "--tokens", MOST)
    assert (done.returncode, done.stdout) == (0, SKY_TEXT + "\n"), done.stderr


def test_each_of_four_ranks_gets_the_tokens_of_transformers_though_one_has_no_head():
    import aiocoll  # not at the top, since recording goes without it

    async def answer(ctx):
        example = runpy.run_path(str(EXAMPLE))
        tokenizer, shard = example["load_tokenizer"](), example["Shard"](ctx.rank, ctx.size)
        answers = {}
        for prompt in TOKENS:
            asked = tokenizer.encode(example["CHAT"].format(prompt)).ids
            answers[prompt] = " ".join([str(token) async for token in shard.generate(ctx, asked, MOST)])
        return shard.layers[0].pairs, answers

    assert aiocoll.spawn(answer, 4) == [(pairs, TOKENS) for pairs in (0, 1, 1, 1)]


def test_the_benchmark_reports_each_contender():
    command = [sys.executable, ROOT / "benchmarks/tensor_parallel.py", "--rounds=1", "--tokens=2"]
    output = subprocess.check_output(command, text=True)
    names = [line.split("|")[1].strip() for line in output.splitlines() if "×" in line]
    assert names == ["Gloo", "aiocoll", "aiocoll as torch.distributed backend", "One rank alone"]
    assert "All gave the same 2 tokens" in output


def print_the_answers_of_transformers(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    for prompt in TOKENS:
        chat = [{"role": "user", "content": prompt}]
        asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        (whole,) = model.generate(**asked, do_sample=False, max_new_tokens=MOST).tolist()
        tokens = [token for token in whole[asked["input_ids"].numel() :] if token != tokenizer.eos_token_id]
        print(prompt, " ".join(map(str, tokens)), tokenizer.decode(tokens), sep="\n  ")


if __name__ == "__main__":
    print_the_answers_of_transformers()
