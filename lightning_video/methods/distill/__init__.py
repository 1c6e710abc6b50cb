"""Distilling a many-step model into a few-step one: DMD and ODE regression."""
