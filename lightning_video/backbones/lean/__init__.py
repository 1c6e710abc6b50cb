"""A faster pass through the transformer blocks that Wan and Helios share. It gives the stock results."""
