"""Adapters for frameworks that build their own writer and reader.

No framework is imported until its adapter is asked for.
"""
