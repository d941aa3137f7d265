"""Text and HTML forms, plots, widgets and magics."""
