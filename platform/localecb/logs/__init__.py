"""Reading of interaction logs in many file formats into one prepared form."""
