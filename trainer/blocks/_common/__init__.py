"""Code that several blocks share."""
