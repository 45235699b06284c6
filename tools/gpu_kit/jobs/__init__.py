"""Whole jobs on real ranks. Each is interrupted, resumed by new processes, and compared."""
