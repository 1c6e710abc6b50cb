"""AnyFlow: Wan with a second time embedding, for the noise level that a jump ends at."""
