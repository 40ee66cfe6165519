"""What makes ``LanguageModel`` fast and small: packing, and an output head that never holds all logits."""
