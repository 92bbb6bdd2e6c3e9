"""Run someone else's model over their data, and leave no trace."""
