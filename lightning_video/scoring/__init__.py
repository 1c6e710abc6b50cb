"""Metrics of videos, as torchmetrics classes."""
