"""Reading weight files safely, and one converter for each foreign format."""
