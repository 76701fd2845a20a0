"""Reading weight files safely, and one converter for each format."""
