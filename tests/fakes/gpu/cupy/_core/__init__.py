"""Arrays. Each op checks its arguments at once, and leaves NumPy to compute when its turn comes."""
