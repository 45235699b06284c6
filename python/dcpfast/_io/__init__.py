"""One rank's save and one rank's load, in terms of keys, boxes and tensors.

It knows nothing of DCP's plans. `plugin` fits it to those, and `training` uses it
directly.
"""
