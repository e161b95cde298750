"""From what a user passes as a prompt to the token ids that vLLM's endpoints would give it."""

from .messages import content_parts, joined_text
from .template import render
from .tokens import Prompt, check_ids, encode, load_tokenizer

__all__ = ["Prompt", "check_ids", "content_parts", "encode", "joined_text", "load_tokenizer", "render"]
