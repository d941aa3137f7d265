"""`nki.isa`: a file for each family of instructions."""
