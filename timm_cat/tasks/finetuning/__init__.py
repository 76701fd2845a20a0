"""From class folders to a Hub folder, on one device."""
