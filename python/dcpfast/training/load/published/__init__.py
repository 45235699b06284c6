"""Loads of published weights: the conventions of Hugging Face's libraries, and the meta device."""
