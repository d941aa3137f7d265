"""The public NKI API on NumPy, faithful per engine, recording a trace."""
