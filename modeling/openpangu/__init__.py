"""openPangu's three architectures."""
