"""`+experiment=fit`: fit a head on some prompts' answers, and choose the drafter's shortlist from them."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ddtree.builders.adaptive import HEAD_FILE
from ddtree.builders.adaptive.privacy import common_tokens
from ddtree.drafters.shortlist import SHORTLIST_FILE, save_shortlist
from ddtree.experiments.harness.schema import as_override
from ddtree.experiments.record.backend import Backend
from ddtree.experiments.record.heads import save_head
from ddtree.experiments.record.material import FitSettings, Material
from ddtree.experiments.record.models import backend_of, lazy_models
from ddtree.hub import CONFIG_FILES, locate
from ddtree.prompts import load_tokenizer
from ddtree.target.config import stop_ids
from ddtree.training.answers import Answer, token_mass

from .recorded import fit_on_recording


def run(settings: FitSettings, folder: Path) -> None:
    if settings.fit.recording is not None:
        fit_on_recording(settings, Path(settings.fit.recording).expanduser(), folder)
        return
    models = lazy_models(settings)
    material = Material.gather(settings, folder, models)
    head = material.fit()
    drafter = Path(settings.needed_drafter()).expanduser().absolute()
    file = save_head(head, folder, drafter)
    is_found = file == drafter / HEAD_FILE
    advice = "tree=adaptive now uses it." if is_found else f"Set {as_override('drafter.head', file)}"
    print(f"Saved {file}. {advice}")
    if head.from_traffic:
        print("It has learnt from people's text, so only its owner can read it. Don't pass it on.")
    if settings.fit.shortlist:
        write_shortlist(material, backend_of(settings, models), settings.fit.shortlist, folder)


def choose_tokens(
    answers: Sequence[Answer],
    special_ids: Iterable[int],
    vocab_size: int,
    size: int,
    conversations: Sequence[int] | None = None,
) -> Tensor:
    """[size]: the special tokens, then the likeliest in these texts, then unseen ones by their ids.

    A BPE vocabulary is numbered in the order of its merges, so a low id is a common token. For people's text,
    `conversations` numbers each answer's, and a token counts only if several had it.
    """
    mass = token_mass(answers, vocab_size)
    for answer in answers:  # Answers quote their prompts.
        mass += torch.bincount(answer.tokens, minlength=vocab_size)
    if conversations is not None:
        mass *= common_tokens([answer.tokens for answer in answers], conversations, vocab_size)
    mass[[token for token in special_ids if token < vocab_size]] = torch.inf
    return mass.argsort(descending=True, stable=True)[:size]


def write_shortlist(material: Material, backend: Backend, size: int, folder: Path) -> None:
    """The tokens that the drafter may offer. Beside it, the file would change every later run's drafts."""
    if size >= material.vocab_size:
        print(f"No shortlist is written: fit.shortlist is not below the vocabulary's {material.vocab_size}.")
        return
    if not backend.takes_shortlist():
        print("No shortlist is written: only a DFlash drafter that uses the target's lm_head takes one.")
        return
    target = locate(material.settings.target.checkpoint, CONFIG_FILES)
    tokenizer = load_tokenizer(material.settings.target.checkpoint)
    special_ids = [*stop_ids(target, tokenizer), *getattr(tokenizer, "added_tokens_decoder", ())]
    answers, vocab_size = material.answers, material.vocab_size
    token_ids = choose_tokens(answers, special_ids, vocab_size, size, material.conversations)
    file = (folder / SHORTLIST_FILE).absolute()
    save_shortlist(file, token_ids)

    held_out = torch.cat([trace.output for recording in material.recordings for trace in recording])
    covered = torch.isin(held_out, token_ids).float().mean().item()
    print(f"Saved {file}. Its {size:,} tokens cover {covered:.1%} of the {len(held_out):,} held-out ones.")
    override = as_override("drafter.shortlist", file)
    print(f'Set {override}, or "shortlist": {json.dumps(str(file))} in speculator_options.')
