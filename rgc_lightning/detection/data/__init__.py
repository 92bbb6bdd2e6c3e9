"""From annotation files to batches of images and boxes on the device."""
