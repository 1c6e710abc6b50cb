"""Distilling a many-step model into a few-step one: DMD, ODE regression and the consistency methods."""
