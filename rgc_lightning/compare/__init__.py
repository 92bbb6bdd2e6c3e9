"""Studies: RAND against RGC on the same data, split, batches and seeds. `arms` imports without torch."""
