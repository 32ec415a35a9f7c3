"""Tableaux, steppers, interpolants and step control. Nothing here knows of tapes.

These modules are internal; `aca.ButcherTableau` is the one public name among them.
"""
