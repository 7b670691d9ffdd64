"""Fine-tunes a pretrained language model as in the PULSE paper, and records it in BF16."""

import random
from pathlib import Path
from typing import Any

import ml_dtypes
import torch

from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.estimate.baselines import Weights
from edge_pulse_sims.bench.folder import load_releases, save_releases
from edge_pulse_sims.bench.plan import Plan

_LEARNING_RATE = 1e-6
_BATCH, _TOKENS = 4, 64
_PHRASES = (
    ("At dawn", "After the storm", "During the night shift", "Before the audit", "On Tuesday"),
    ("the rover", "a warehouse cart", "our survey drone", "the left arm", "an old quadruped"),
    ("carried", "inspected", "dropped", "mapped", "avoided", "photographed", "lifted"),
    ("a wet crate", "the north fence", "three pallets", "a cracked pipe", "the loading ramp"),
    ("and lost its signal", "but ran low on charge", "while it rained", "without any help"),
)


def record(model_name: str, plan: Plan, path: Path) -> None:
    model, tokenizer = _load(model_name)
    optimizer = torch.optim.Adam(model.parameters(), _LEARNING_RATE, fused=True)
    words = random.Random(plan.seed)
    torch.manual_seed(plan.seed)
    model.train()

    def step() -> None:
        rows = [tokenizer(_text(words))["input_ids"][:_TOKENS] for _ in range(_BATCH)]
        tokens = torch.tensor(rows)
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()

    def published() -> dict[str, Any]:
        # npz has no bfloat16. Unlike state_dict, named_parameters lists a tied tensor once.
        return {
            name: master.detach().bfloat16().view(torch.int16).numpy()
            for name, master in model.named_parameters()
        }

    for _ in range(plan.model_warm_up_steps):
        step()
    releases = [published()]
    for _ in range(plan.model_steps):
        step()
        releases.append(published())
    save_releases(path, releases)


def load(path: Path) -> list[Weights]:
    return [{k: v.view(ml_dtypes.bfloat16) for k, v in r.items()} for r in load_releases(path)]


def _load(name: str) -> tuple[Any, Any]:
    # Only a run with a model needs it.
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        model = AutoModelForCausalLM.from_pretrained(name)
        return model.float(), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise EdgePulseError(
            f"cannot load the model {name!r}; give --model a causal language model's name or "
            f"folder, or 'none' to leave it out: {error}"
        ) from error


def _text(words: random.Random) -> str:
    """Made-up log entries, with more words than a row has tokens."""
    return " ".join(
        f"{' '.join(map(words.choice, _PHRASES))} for {words.randrange(2, 500)} seconds."
        for _ in range(_TOKENS // len(_PHRASES))
    )
