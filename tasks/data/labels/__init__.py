"""Turns labels, as people write them, into targets: one class, a set of classes or a score."""

from .classes import Samples, content_digest, find_names, normalize_label, split, to_targets

tidy = normalize_label
"""Its name in version 0.1.0."""

__all__ = ["Samples", "content_digest", "find_names", "normalize_label", "split", "to_targets"]
