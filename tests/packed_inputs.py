"""Three documents, packed with each kind of mark."""

import torch
from transformers import DataCollatorWithFlattening

from tiny_models import VOCABULARY

LENGTHS = [5, 1, 7]
MARKS = {
    "everything": {"return_flash_attn_kwargs": True, "return_seq_idx": True},
    "lengths": {"return_flash_attn_kwargs": True, "return_position_ids": False},
    "seq_idx": {"return_seq_idx": True, "return_position_ids": False},
    "positions": {},
}


def documents(lengths=LENGTHS):
    return torch.randint(3, VOCABULARY, (sum(lengths),), generator=torch.Generator().manual_seed(2)).split(
        lengths
    )


def packed(marks, lengths=LENGTHS):
    inputs = DataCollatorWithFlattening(**MARKS[marks])([{"input_ids": ids} for ids in documents(lengths)])
    del inputs["labels"]
    return inputs


def alone(model):
    return torch.cat([model(ids[None])[0] for ids in documents()], 1)


def with_gradients(model, out):
    """Through `backward`, which reentrant checkpointing needs."""
    model.zero_grad()
    out.sin().mean().backward()
    return out, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
