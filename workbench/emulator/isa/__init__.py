"""`nki.isa`: a file per instruction family. Each lists its public names in `__all__`."""
