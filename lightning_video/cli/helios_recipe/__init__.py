"""Recipes of Helios's own trainer, translated into experiments."""
