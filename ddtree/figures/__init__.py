"""Figures, drawn from plain numbers so that saved results can be drawn again."""
