"""A run, built from settings: its folder, resuming and tracking. `settings` and `schema` import without torch."""
