"""One short file per family, composed from `layers` and `generation`."""
