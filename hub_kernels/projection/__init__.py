"""Linear projections with the norm before them and the residual add after them."""
