"""What a user reads: the console, CSV files and pages, each file written atomically."""
