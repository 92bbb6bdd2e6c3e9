"""From image files to cached pixels and splits, for any task."""
