"""Figures, widgets and pages. They draw results and never run a model."""
