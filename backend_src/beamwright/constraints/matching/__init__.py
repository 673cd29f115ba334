"""Follows each sequence through its compiled guide, and makes the masks of a step."""
