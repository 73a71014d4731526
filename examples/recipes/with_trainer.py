"""Hugging Face's Trainer on aiocoll: a small GPT-2 learns the bytes of Python's help text.

torchrun --nproc-per-node 2 examples/recipes/with_trainer.py [BACKEND]

Trainer's `ddp_backend` takes only names that it knows, but it uses a process group that is already there.
"""

import sys
import tempfile
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers

import aiocoll.torch  # noqa: F401  (registers the backend)


def main(backend="aiocoll"):
    dist.init_process_group(backend)

    text = torch.tensor(list(topics["types"].encode()[: 64 * 320])).view(-1, 64)
    rows = [{"input_ids": row, "labels": row} for row in text]
    transformers.set_seed(0)
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 64, "n_layer": 2, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, use_cpu=True, max_steps=20, learning_rate=3e-3, logging_steps=5, disable_tqdm=True
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows[32:], eval_dataset=rows[:32])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        held_out = trainer.evaluate()["eval_loss"]

    if dist.get_rank() == 0:
        for entry in trainer.state.log_history:
            if "loss" in entry:
                print(f"step {entry['step']:2}: loss {entry['loss']:.5f}")
        print(f"held out: loss {held_out:.5f}, on {dist.get_backend()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
