"""The live objects of a training run, by the names that a checkpoint gives them."""
