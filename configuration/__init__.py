"""One config file per family, their validation, and the export of stand-alone code."""
