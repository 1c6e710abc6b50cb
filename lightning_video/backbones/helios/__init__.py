"""The Helios transformer, which also runs Wan's weights."""
