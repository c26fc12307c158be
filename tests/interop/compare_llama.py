"""Holds `examples/llama` to transformers on PyTorch: its greedy tokens in f32, and the error of its logits in bf16.

Usage: compare_llama.py EXECUTABLE MODEL_FOLDER. The folder needs tokenizer_config.json too, for the chat template.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = ["What is a derivative?", "Write a short story about a lighthouse.", "Explain how rain forms."]
LENGTH = 32


def ours(executable: str, folder: str, prompt: str, dtype: str) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as work:
        path = Path(work, "logits.npy")
        options = ["--prompt", prompt, "--dtype", dtype, "--length", str(LENGTH), "--logits", str(path)]
        subprocess.run([executable, "--model", folder, *options], check=True)
        return torch.from_numpy(np.load(path))


@torch.inference_mode()
def main(executable: str, folder: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    exact, rounded = (AutoModelForCausalLM.from_pretrained(folder, dtype=it) for it in (torch.float32, torch.bfloat16))
    errors = []
    for prompt in PROMPTS:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        start = inputs["input_ids"].shape[1]
        wanted = exact.generate(**inputs, max_new_tokens=LENGTH, do_sample=False)[0, start:]
        assert torch.equal(ours(executable, folder, prompt, "f32").argmax(-1), wanted), prompt

        # Both of PyTorch's models read the tokens that we chose in bf16.
        got = ours(executable, folder, prompt, "bf16")
        text = torch.cat([inputs["input_ids"][0], got.argmax(-1)[:-1]])[None]
        truth, theirs = (model(text).logits[0, start - 1 :].float() for model in (exact, rounded))
        errors.append([(logits - truth).abs().mean().item() for logits in (got, theirs)])
    our_error, their_error = np.mean(errors, axis=0)
    print(f"the greedy tokens are equal; bf16 logits are off by {our_error:.3f}, and PyTorch's by {their_error:.3f}")
    assert our_error <= their_error


if __name__ == "__main__":
    main(*sys.argv[1:])
