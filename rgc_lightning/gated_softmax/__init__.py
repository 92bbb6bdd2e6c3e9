"""Memisevic's gated softmax classifier on pixels. Its Lightning classes are in `.classifier` and `.data`."""
