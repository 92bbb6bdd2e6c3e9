"""From a folder or a CSV of images to batches on the device."""
