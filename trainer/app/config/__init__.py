"""Composing, checking and saving configs."""
