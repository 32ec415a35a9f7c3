"""How accurate the gradients are, beside those of torchdiffeq's two modes."""
