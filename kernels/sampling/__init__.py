"""From logits to tokens: the target's draw, its noise, and a drafter's likeliest candidates."""
