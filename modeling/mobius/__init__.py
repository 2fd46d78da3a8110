"""Intern-S2-Mobius: the text stack with its draft head, and the models around it."""
