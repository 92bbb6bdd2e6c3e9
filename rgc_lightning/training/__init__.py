"""What the built-in models share: the base module, checkpoints, the optimiser and the validation curve."""
