"""The base of every regime, and a folder for each family of methods. No family imports another."""
