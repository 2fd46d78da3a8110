"""Rotary position tables and their application to heads."""
