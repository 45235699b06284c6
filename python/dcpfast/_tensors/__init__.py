"""The kinds of tensor, and copies between devices and host memory."""
