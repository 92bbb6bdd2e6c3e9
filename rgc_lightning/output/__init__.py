"""What a user reads: CSV files and pages, each file written atomically."""
