"""A live model, by the names that it has with no wrapper."""
