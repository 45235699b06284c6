"""For frameworks that build their own writer and reader. Nothing here imports one unasked."""
