"""One file per source layout, around one streaming reader and writer."""
