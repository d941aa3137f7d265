"""Chooses where a kernel runs, and runs it there."""
